-- The release that wrote format 1 does not check the format when it commits, but it does read `retirement`. This row
-- stops it, and completes its message: "this store has been retired, …; its ledger is now in …".
ALTER TABLE retirement RENAME TO handover;
CREATE VIEW retirement AS
SELECT 0 AS attempt, 'a newer format, which this release cannot write; upgrade Onceward' AS target, TRUE AS final;

-- One row: whether the file needs its write-ahead log. It is 'closed', 'open' or 'lost'. See `log.rs`.
CREATE TABLE log (
    state TEXT NOT NULL
);

INSERT INTO log VALUES ('closed');

-- What the clock showed when `due_ms` and `expires_ms` were worked out from it. It is NULL for a run that waits for a
-- time of its own. One in the future shows that the clock has stepped back.
ALTER TABLE runs ADD since_ms INTEGER;

UPDATE runs SET since_ms = updated_ms FROM journals WHERE id = journal AND (holder IS NOT NULL OR due_ms <= updated_ms);

CREATE INDEX runs_by_since ON runs (since_ms) WHERE since_ms IS NOT NULL;

-- The oldest calls that the holder of the lease was executing when it last renewed that, as JSON.
ALTER TABLE runs ADD executing TEXT;
