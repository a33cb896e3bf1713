-- `unsealed` is the first entry that no leaf covers, if there is one.
CREATE TABLE journals (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    secret     BLOB,
    parent     TEXT,
    first      INTEGER NOT NULL,
    len        INTEGER NOT NULL,
    bookmark   INTEGER,
    updated_ms INTEGER NOT NULL,
    unsealed   INTEGER,
    erased     INTEGER NOT NULL DEFAULT FALSE
);

CREATE INDEX journals_unsealed ON journals (id) WHERE unsealed IS NOT NULL;
CREATE INDEX journals_by_parent ON journals (parent) WHERE parent IS NOT NULL;

CREATE TABLE entries (
    id       INTEGER PRIMARY KEY,
    journal  INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    envelope BLOB NOT NULL,
    payload  BLOB,
    UNIQUE (journal, seq)
);

-- The Merkle tree. A leaf names its journal, so that one which has gone can still be named.
CREATE TABLE leaves (
    number  INTEGER PRIMARY KEY,
    journal TEXT NOT NULL,
    seq     INTEGER NOT NULL,
    hashes  BLOB NOT NULL
);

CREATE INDEX leaves_by_journal ON leaves (journal, seq);

-- One row: the latest seal.
CREATE TABLE seal (
    size INTEGER NOT NULL,
    note TEXT
);

INSERT INTO seal VALUES (0, NULL);

-- An index of the runs' journals, and their leases. Nothing here is signed, and no guarantee rests on it.
CREATE TABLE runs (
    journal    INTEGER PRIMARY KEY,
    agent      TEXT NOT NULL,
    queue      TEXT NOT NULL,
    starter    TEXT NOT NULL,
    status     TEXT NOT NULL,
    waits      TEXT NOT NULL,
    due_ms     INTEGER,
    root       TEXT,
    spent      TEXT NOT NULL,
    epoch      INTEGER,
    holder     TEXT,
    expires_ms INTEGER
);

CREATE INDEX runs_by_status ON runs (status, journal);
CREATE INDEX runs_by_starter ON runs (starter, journal);
CREATE INDEX runs_by_due ON runs (queue, agent, due_ms) WHERE due_ms IS NOT NULL;
CREATE INDEX runs_by_root ON runs (root, status, journal) WHERE root IS NOT NULL;
CREATE INDEX runs_by_holder ON runs (holder) WHERE holder IS NOT NULL;

-- The servers and workers whose ends are not on record. Only a worker has an `about`.
CREATE TABLE processes (
    started    INTEGER PRIMARY KEY,
    about      TEXT,
    holder     TEXT NOT NULL,
    seen_ms    INTEGER NOT NULL,
    expires_ms INTEGER NOT NULL
);

-- An index of the entries that the stability record is made from.
CREATE TABLE incidents (
    id      INTEGER PRIMARY KEY,
    journal INTEGER NOT NULL,
    seq     INTEGER NOT NULL,
    time_ms INTEGER NOT NULL,
    kind    TEXT NOT NULL
);

CREATE INDEX incidents_by_journal ON incidents (journal, kind);

-- An index of the records' journals. `principal_due` and `performer_due` name a party whose turn it is.
CREATE TABLE records (
    journal       INTEGER PRIMARY KEY,
    name          TEXT NOT NULL,
    status        TEXT NOT NULL,
    principal     TEXT NOT NULL,
    performer     TEXT NOT NULL,
    principal_due TEXT,
    performer_due TEXT,
    parent        TEXT,
    expires_ms    INTEGER,
    stalls_ms     INTEGER,
    due_ms        INTEGER
);

CREATE INDEX records_by_principal ON records (principal);
CREATE INDEX records_by_performer ON records (performer);
CREATE INDEX records_by_principal_due ON records (principal_due) WHERE principal_due IS NOT NULL;
CREATE INDEX records_by_performer_due ON records (performer_due) WHERE performer_due IS NOT NULL;
CREATE INDEX records_by_parent ON records (parent) WHERE parent IS NOT NULL;
CREATE INDEX records_by_due ON records (due_ms) WHERE due_ms IS NOT NULL;
CREATE INDEX records_by_stall ON records (stalls_ms) WHERE stalls_ms IS NOT NULL;

-- The runs' streams. `cursor` is the one after the batch.
CREATE TABLE chunks (
    journal INTEGER NOT NULL,
    cursor  INTEGER NOT NULL,
    data    BLOB NOT NULL,
    UNIQUE (journal, cursor)
);

-- Lifecycle events, and how far each webhook has come through them.
CREATE TABLE notices (
    number  INTEGER PRIMARY KEY AUTOINCREMENT,
    journal INTEGER NOT NULL,
    data    TEXT NOT NULL,
    made_ms INTEGER NOT NULL
);

CREATE INDEX notices_by_journal ON notices (journal);

CREATE TABLE marks (
    name TEXT PRIMARY KEY,
    data TEXT NOT NULL
);

-- Replies to requests that had an idempotency key.
CREATE TABLE memos (
    id      INTEGER PRIMARY KEY,
    key     BLOB NOT NULL UNIQUE,
    seal    BLOB NOT NULL,
    reply   TEXT NOT NULL,
    about   TEXT NOT NULL,
    made_ms INTEGER NOT NULL
);

CREATE INDEX memos_by_journal ON memos (about);

-- While this has a row, nothing else may be written: the ledger is being copied to `target`, or has been.
CREATE TABLE retirement (
    attempt INTEGER NOT NULL,
    target  TEXT NOT NULL,
    final   INTEGER NOT NULL
);
