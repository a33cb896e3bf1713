CREATE TABLE journals (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    secret     BLOB,
    parent     TEXT,
    first      INTEGER NOT NULL,
    len        INTEGER NOT NULL,
    bookmark   INTEGER,
    updated_ms INTEGER NOT NULL
);

CREATE TABLE entries (
    id       INTEGER PRIMARY KEY,
    journal  INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    envelope BLOB NOT NULL,
    payload  BLOB,
    UNIQUE (journal, seq)
);

-- An index of the runs' journals, and their leases. Nothing here is signed, and no guarantee rests on it.
CREATE TABLE runs (
    journal    INTEGER PRIMARY KEY,
    agent      TEXT NOT NULL,
    status     TEXT NOT NULL,
    waits      TEXT NOT NULL,
    epoch      INTEGER,
    holder     TEXT,
    expires_ms INTEGER
);

CREATE INDEX runs_by_status ON runs (status, journal);
