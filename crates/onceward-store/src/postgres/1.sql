-- `@` is the store's schema. The tables are those of the SQLite store, which describes them.

-- One row. While `importing` is set, the store holds part of a copy, and cannot be opened. `notices` is the
-- number of the latest of those.
CREATE TABLE @.onceward (
    version   integer NOT NULL,
    importing bigint,
    notices   bigint NOT NULL
);
INSERT INTO @.onceward VALUES (0, NULL, 0);

CREATE TABLE @.journals (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name       text COLLATE "C" NOT NULL UNIQUE,
    secret     bytea,
    parent     text,
    first      bigint NOT NULL,
    len        bigint NOT NULL,
    bookmark   bigint,
    updated_ms bigint NOT NULL,
    unsealed   bigint,
    erased     boolean NOT NULL DEFAULT false
) WITH (fillfactor = 80);

CREATE INDEX ON @.journals (id) WHERE unsealed IS NOT NULL;
CREATE INDEX ON @.journals (parent) WHERE parent IS NOT NULL;

-- `token` is the random number of the request that wrote the row.
CREATE TABLE @.entries (
    journal  bigint NOT NULL,
    seq      bigint NOT NULL,
    token    bigint NOT NULL,
    envelope bytea NOT NULL,
    payload  bytea,
    PRIMARY KEY (journal, seq)
);
ALTER TABLE @.entries ALTER payload SET STORAGE EXTERNAL;

CREATE TABLE @.leaves (
    number  bigint PRIMARY KEY,
    journal text COLLATE "C" NOT NULL,
    seq     bigint NOT NULL,
    hashes  bytea NOT NULL
);

CREATE INDEX ON @.leaves (journal, seq);

CREATE TABLE @.seal (
    size bigint NOT NULL,
    note text
);
INSERT INTO @.seal VALUES (0, NULL);

CREATE TABLE @.runs (
    journal    bigint PRIMARY KEY,
    agent      text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    starter    text COLLATE "C" NOT NULL,
    status     text COLLATE "C" NOT NULL,
    waits      text NOT NULL,
    due_ms     bigint,
    root       text COLLATE "C",
    spent      text NOT NULL,
    epoch      bigint,
    expires_ms bigint
) WITH (autovacuum_vacuum_scale_factor = 0.01);

CREATE INDEX ON @.runs (status, journal);
CREATE INDEX ON @.runs (starter, journal);
CREATE INDEX ON @.runs (root, status, journal) WHERE root IS NOT NULL;
CREATE INDEX ON @.runs (queue, agent, due_ms) WHERE due_ms IS NOT NULL;

CREATE TABLE @.processes (
    started    bigint PRIMARY KEY,
    about      text,
    seen_ms    bigint NOT NULL,
    expires_ms bigint NOT NULL
);

CREATE TABLE @.incidents (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    journal bigint NOT NULL,
    seq     bigint NOT NULL,
    time_ms bigint NOT NULL,
    kind    text NOT NULL
);

CREATE INDEX ON @.incidents (journal, kind);

CREATE TABLE @.records (
    journal       bigint PRIMARY KEY,
    name          text NOT NULL,
    status        text NOT NULL,
    principal     text COLLATE "C" NOT NULL,
    performer     text COLLATE "C" NOT NULL,
    principal_due text COLLATE "C",
    performer_due text COLLATE "C",
    parent        text COLLATE "C",
    expires_ms    bigint,
    stalls_ms     bigint,
    due_ms        bigint
);

CREATE INDEX ON @.records (principal, journal);
CREATE INDEX ON @.records (performer, journal);
CREATE INDEX ON @.records (principal_due) WHERE principal_due IS NOT NULL;
CREATE INDEX ON @.records (performer_due) WHERE performer_due IS NOT NULL;
CREATE INDEX ON @.records (parent) WHERE parent IS NOT NULL;
CREATE INDEX ON @.records (due_ms) WHERE due_ms IS NOT NULL;
CREATE INDEX ON @.records (stalls_ms) WHERE stalls_ms IS NOT NULL;

CREATE TABLE @.chunks (
    journal bigint NOT NULL,
    cursor  bigint NOT NULL,
    data    bytea NOT NULL,
    PRIMARY KEY (journal, cursor)
);

-- Ids are not committed in order, so a notice gets its number afterwards, from the first reader to see it.
CREATE TABLE @.notices (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    number  bigint UNIQUE,
    journal bigint NOT NULL,
    data    bytea NOT NULL,
    made_ms bigint NOT NULL
);

CREATE INDEX ON @.notices (journal);

CREATE TABLE @.marks (
    name text PRIMARY KEY,
    data text NOT NULL
);

CREATE TABLE @.memos (
    key     bytea PRIMARY KEY,
    token   bigint NOT NULL,
    seal    bytea NOT NULL,
    reply   bytea NOT NULL,
    about   text NOT NULL,
    made_ms bigint NOT NULL
);

CREATE INDEX ON @.memos (made_ms);
CREATE INDEX ON @.memos (about);

-- Functions are in PL/pgSQL, which is parsed once a connection and not at each call.
CREATE FUNCTION @.now_ms() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN floor(date_part('epoch', clock_timestamp()) * 1000)::bigint;
END
$$;

-- Whatever the database is set to, a commit that calls this waits for its disk and for any synchronous replica's, and
-- says so if that wait is cut short.
CREATE FUNCTION @.durably() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN set_config('client_min_messages', 'warning', true);
END
$$;

-- Adds one entry to each journal that has the length and the term that are given, and returns those entries' tokens.
-- It passes over a journal that is locked, and so cannot wait in a circle.
CREATE FUNCTION @.grow(names text[], seqs bigint[], terms bigint[], times bigint[], tokens bigint[], envelopes bytea[],
    payloads bytea[]) RETURNS bigint[]
LANGUAGE plpgsql SET lock_timeout = '10s' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    made bigint[];
BEGIN
    WITH free AS MATERIALIZED (
        SELECT n, locked FROM generate_subscripts(names, 1) AS n,
            LATERAL (SELECT id AS locked FROM @.journals WHERE name = names[n] FOR UPDATE SKIP LOCKED) AS one
    ), grown AS (
        UPDATE @.journals SET len = len + 1, updated_ms = times[n], unsealed = coalesce(unsealed, len) FROM free
        -- Without the first test, a plan that was made while the table was small would read all of it.
        WHERE id = ANY (ARRAY(SELECT locked FROM free))
            AND id = locked AND len = seqs[n] AND terms[n] = (SELECT len FROM @.journals WHERE name = 'ledger')
        RETURNING id, n
    ), added AS (
        INSERT INTO @.entries SELECT id, seqs[n], tokens[n], envelopes[n], payloads[n] FROM grown RETURNING token
    )
    SELECT ARRAY(SELECT token FROM added) INTO made;
    RETURN made;
END
$$;

-- Compares and appends, for each of `requests`. A write's entries are a slice of `envelopes` and `payloads`, and a memo's
-- seal and reply are one item of each. A batch of chunks or a notice is one of `payloads`.
-- Returns which requests have been made, now or by an earlier try.
CREATE FUNCTION @.append(names text[], requests jsonb, envelopes bytea[], payloads bytea[]) RETURNS boolean[]
LANGUAGE plpgsql SET lock_timeout = '10s' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    made boolean[] := '{}';
    request jsonb; own bigint; writes jsonb; memo jsonb; w jsonb; it jsonb;
    ids bigint[]; this bigint; length bigint; at bigint; fits boolean; writer bigint; term bigint;
BEGIN
    -- In order, so that two batches cannot wait for each other.
    PERFORM FROM @.journals WHERE name = ANY (names) ORDER BY name FOR UPDATE;
    -- Not locked, or all appends would take turns. Whoever ends a term waits for those that may have read it.
    term := coalesce((SELECT len FROM @.journals WHERE name = 'ledger'), 0);
    FOR r IN 0 .. jsonb_array_length(requests) - 1 LOOP
        request := requests -> r;
        own := request -> 'token';
        writes := request -> 'writes';
        memo := request -> 'memo';
        ids := '{}';
        fits := true;
        writer := NULL;
        FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
            w := writes -> n;
            SELECT id, len INTO this, length FROM @.journals WHERE name = w ->> 'name' FOR UPDATE;
            fits := length IS NOT DISTINCT FROM (w ->> 'expect')::bigint;
            IF NOT fits THEN
                SELECT token INTO writer FROM @.entries WHERE journal = this AND seq = (w -> 'at')::bigint;
                EXIT;
            END IF;
            IF w ->> 'term' IS NOT NULL THEN
                fits := (w -> 'term')::bigint = term;
                IF fits AND w ->> 'parent' IS NOT NULL THEN
                    fits := NOT EXISTS (SELECT FROM @.journals WHERE name = w ->> 'parent' AND erased);
                END IF;
                IF fits AND w ? 'erases' THEN
                    fits := NOT EXISTS (SELECT FROM @.journals WHERE parent = w ->> 'name' AND NOT erased);
                END IF;
                EXIT WHEN NOT fits;
            END IF;
            ids := ids || this;
        END LOOP;
        IF fits AND memo IS NOT NULL THEN
            SELECT token INTO writer FROM @.memos WHERE key = decode(memo ->> 'key', 'hex') FOR UPDATE;
            fits := NOT FOUND;
        END IF;
        made := made || (fits OR writer IS NOT DISTINCT FROM own);
        CONTINUE WHEN NOT fits;

        IF memo IS NOT NULL THEN
            INSERT INTO @.memos VALUES (decode(memo ->> 'key', 'hex'), own, envelopes[(memo -> 'item')::int],
                payloads[(memo -> 'item')::int], memo ->> 'about', @.now_ms());
            at := @.now_ms() - (memo -> 'lifetime_ms')::bigint;
            DELETE FROM @.memos WHERE key = ANY (ARRAY(
                SELECT key FROM @.memos WHERE made_ms < at ORDER BY made_ms LIMIT 4 FOR UPDATE SKIP LOCKED));
        END IF;
        FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
            w := writes -> n;
            this := ids[n + 1];
            at := w -> 'at';
            length := at + (w -> 'count')::int;
            IF this IS NULL THEN
                INSERT INTO @.journals (name, secret, parent, first, len, bookmark, updated_ms, unsealed)
                VALUES (w ->> 'name', decode(w ->> 'secret', 'hex'), w ->> 'parent', at, length,
                    (w ->> 'bookmark')::bigint, (w -> 'time')::bigint, at)
                RETURNING id INTO this;
            ELSE
                UPDATE @.journals SET len = length, bookmark = coalesce((w ->> 'bookmark')::bigint, bookmark),
                    updated_ms = (w -> 'time')::bigint, unsealed = coalesce(unsealed, nullif(at, length))
                WHERE id = this;
            END IF;
            IF w ->> 'name' = 'ledger' THEN
                term := length;
            END IF;
            FOR item IN (w -> 'item')::int .. (w -> 'item')::int + (w -> 'count')::int - 1 LOOP
                INSERT INTO @.entries VALUES (this, at, own, envelopes[item], payloads[item]);
                at := at + 1;
            END LOOP;

            it := w -> 'run';
            IF it IS NOT NULL THEN
                INSERT INTO @.runs AS old VALUES (this, it ->> 'agent', it ->> 'queue', it ->> 'starter',
                    it ->> 'status', it ->> 'waits', (it ->> 'due')::bigint, it ->> 'root', it ->> 'spent')
                ON CONFLICT (journal) DO UPDATE SET agent = excluded.agent, queue = excluded.queue,
                    status = excluded.status, waits = excluded.waits, spent = excluded.spent,
                    expires_ms = CASE WHEN (it -> 'leased')::boolean THEN old.expires_ms END,
                    due_ms = CASE WHEN (it -> 'leased')::boolean AND old.expires_ms > excluded.due_ms
                        THEN old.expires_ms ELSE excluded.due_ms END;
            END IF;
            it := w -> 'lease';
            IF it IS NOT NULL THEN
                at := @.now_ms() + (it -> 'ttl_ms')::bigint;
                UPDATE @.runs SET epoch = (it -> 'epoch')::bigint, expires_ms = at,
                    due_ms = CASE WHEN due_ms IS NOT NULL THEN at END
                WHERE journal = this;
            END IF;
            FOR c IN 0 .. coalesce(jsonb_array_length(w -> 'chunks'), 0) - 1 LOOP
                it := w -> 'chunks' -> c;
                INSERT INTO @.chunks VALUES (this, (it -> 'end')::bigint, payloads[(it -> 'item')::int])
                ON CONFLICT DO NOTHING;
            END LOOP;
            FOR c IN 0 .. coalesce(jsonb_array_length(w -> 'incidents'), 0) - 1 LOOP
                it := w -> 'incidents' -> c;
                INSERT INTO @.incidents VALUES (DEFAULT, this, (it -> 0)::bigint, (it -> 1)::bigint, it ->> 2);
            END LOOP;
            it := w -> 'notices';
            IF it IS NOT NULL THEN
                at := @.now_ms();
                INSERT INTO @.notices (journal, data, made_ms)
                SELECT this, unnest(payloads[(it -> 'item')::int : (it -> 'last')::int]), at;
                DELETE FROM @.notices WHERE id = ANY (ARRAY(
                    SELECT id FROM @.notices WHERE id = ANY (ARRAY(SELECT id FROM @.notices ORDER BY id LIMIT 4))
                        AND made_ms < at - (it -> 'lifetime_ms')::bigint
                    FOR UPDATE SKIP LOCKED));
            END IF;
            it := w -> 'record';
            IF it IS NOT NULL THEN
                DELETE FROM @.records WHERE journal = this;
                INSERT INTO @.records
                SELECT * FROM jsonb_populate_record(NULL::@.records, it || jsonb_build_object('journal', this));
            END IF;
            IF w ? 'erases' THEN
                UPDATE @.journals SET erased = true, secret = decode(w ->> 'erases', 'hex') WHERE id = this;
                UPDATE @.entries SET payload = NULL WHERE journal = this AND seq < length - 1;
                UPDATE @.memos SET reply = '' WHERE about = w ->> 'name';
                UPDATE @.notices SET data = '' WHERE journal = this;
                DELETE FROM @.runs WHERE journal = this;
                DELETE FROM @.records WHERE journal = this;
                DELETE FROM @.chunks WHERE journal = this;
                DELETE FROM @.incidents WHERE journal = this;
            END IF;
        END LOOP;
    END LOOP;
    RETURN made;
END
$$;

-- Adds leaves to the tree, if it has `was` of them. A second try that finds its own note has succeeded.
CREATE FUNCTION @.extend(was bigint, signed text, names text[], seqs bigint[], hashes bytea[]) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '10s' SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE @.seal SET size = was + cardinality(names), note = signed WHERE size = was;
    IF NOT FOUND THEN
        RETURN EXISTS (SELECT FROM @.seal WHERE size = was + cardinality(names) AND note = signed FOR UPDATE);
    END IF;
    INSERT INTO @.leaves SELECT was + place - 1, name, seq, hash
    FROM unnest(names, seqs, hashes) WITH ORDINALITY AS new (name, seq, hash, place);
    -- In the order that appends lock them.
    PERFORM FROM @.journals WHERE name = ANY (names) ORDER BY name FOR UPDATE;
    UPDATE @.journals SET unsealed = CASE WHEN len > next THEN next END
    FROM (SELECT sealed, max(seq) + 1 AS next FROM unnest(names, seqs) AS new (sealed, seq) GROUP BY sealed) AS ends
    WHERE name = sealed;
    RETURN true;
END
$$;

-- A function only so that its plan is kept, as an idle worker calls nothing else.
CREATE FUNCTION @.claim(queues text[], agents text[], whose text, tree text, most bigint, now_ms bigint,
    until_ms bigint)
RETURNS text[] LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ids bigint[];
BEGIN
    ids := ARRAY(
        SELECT journal FROM unnest(queues, agents) AS wanted (queue, agent), LATERAL (
            SELECT journal, due_ms FROM @.runs
            WHERE queue = wanted.queue AND agent = wanted.agent AND due_ms <= now_ms
                AND (whose IS NULL OR starter = whose) AND (tree IS NULL OR root = tree)
            ORDER BY due_ms LIMIT most FOR UPDATE SKIP LOCKED
        ) AS due ORDER BY due_ms, journal LIMIT most);
    IF ids = '{}' THEN
        RETURN '{}';
    END IF;
    -- A claim that is lost in a crash does no harm.
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE @.runs SET due_ms = until_ms WHERE journal = ANY (ids);
    RETURN ARRAY(SELECT name FROM @.journals WHERE id = ANY (ids) ORDER BY array_position(ids, id));
END
$$;

-- Numbers the notices that have been committed since the last call, and returns the highest number.
CREATE FUNCTION @.number_notices() RETURNS bigint LANGUAGE plpgsql SET lock_timeout = '10s' AS $$
DECLARE
    last bigint; added bigint;
BEGIN
    IF EXISTS (SELECT FROM @.notices WHERE number IS NULL) THEN
        SELECT notices INTO last FROM @.onceward FOR UPDATE;
        UPDATE @.notices SET number = last + place
        FROM (SELECT id AS fresh, row_number() OVER (ORDER BY id) AS place FROM @.notices WHERE number IS NULL) AS unnumbered
        WHERE id = fresh;
        GET DIAGNOSTICS added = ROW_COUNT;
        UPDATE @.onceward SET notices = last + added;
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN (SELECT notices FROM @.onceward);
END
$$;
