-- Refuses a process that writes another format than the store's.
CREATE FUNCTION @.require_format(format integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stored integer := (SELECT version FROM @.onceward);
BEGIN
    IF stored <> format THEN
        RAISE 'it has been migrated to format %, which this release cannot write; upgrade Onceward', stored
        USING ERRCODE = 'OW001';
    END IF;
    RETURN true;
END
$$;

-- Every commit to the ledger calls this after it has written. So one that had to wait for a migration is refused too.
-- Whatever the database is set to, the commit then waits for its disk and for any synchronous replica's, and says so if
-- that wait is cut short.
CREATE FUNCTION @.durably(format integer) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF @.require_format(format) AND current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN set_config('client_min_messages', 'warning', true);
END
$$;

-- The release that wrote format 1 calls these two, and does not say which format it writes.
CREATE OR REPLACE FUNCTION @.durably() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN @.durably(1);
END
$$;

CREATE OR REPLACE FUNCTION @.claim(queues text[], agents text[], whose text, tree text, most bigint, now_ms bigint,
    until_ms bigint)
RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @.require_format(1);
    RETURN '{}';
END
$$;

-- The mark `home` names its own table and the transaction that wrote it. Replicas, VACUUM and pg_upgrade keep both.
-- Restoring a dump keeps only the text, which then no longer fits.
CREATE FUNCTION @.settle_in() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @.marks VALUES ('home', '@.marks'::regclass::oid || '/' || txid_current() % 4294967296)
    ON CONFLICT (name) DO UPDATE SET data = excluded.data;
END
$$;

CREATE FUNCTION @.was_restored() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @.marks WHERE name = 'home' AND data <> tableoid::text || '/' || xmin::text);
END
$$;

PERFORM @.settle_in();

-- Refuses a store that has gone back in time: one that was restored, or that lacks an entry which the caller saw
-- acknowledged.
CREATE FUNCTION @.vouch(names text[], seqs bigint[], tokens bigint[]) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF @.was_restored() THEN
        RAISE 'it has been restored from a dump' USING ERRCODE = 'OW002';
    END IF;
    FOR n IN 1 .. cardinality(names) LOOP
        PERFORM FROM @.entries
        WHERE journal = (SELECT id FROM @.journals WHERE name = names[n]) AND seq = seqs[n] AND token = tokens[n];
        IF NOT FOUND THEN
            RAISE 'it has lost a commit' USING ERRCODE = 'OW002';
        END IF;
    END LOOP;
    RETURN true;
END
$$;

ALTER TABLE @.runs ADD since_ms bigint, ADD executing text;

UPDATE @.runs SET since_ms = updated_ms FROM @.journals
WHERE id = journal AND (expires_ms IS NOT NULL OR due_ms <= updated_ms);

CREATE INDEX ON @.runs (since_ms) WHERE since_ms IS NOT NULL;

-- Brings back the times that were worked out before the clock stepped back, as if they had been worked out at `now_ms`.
-- So a lease gets its whole span again.
CREATE FUNCTION @.follow_clock(now_ms bigint, slack_ms bigint, only_leases boolean) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM FROM @.runs WHERE since_ms > now_ms + slack_ms AND (expires_ms IS NOT NULL OR NOT only_leases) LIMIT 1;
    IF FOUND AND has_table_privilege('@.runs', 'UPDATE') THEN
        UPDATE @.runs
        SET due_ms = due_ms - since_ms + now_ms, expires_ms = expires_ms - since_ms + now_ms, since_ms = now_ms
        WHERE journal = ANY (ARRAY(
            SELECT journal FROM @.runs
            WHERE since_ms > now_ms + slack_ms AND (expires_ms IS NOT NULL OR NOT only_leases) FOR UPDATE SKIP LOCKED));
    END IF;
END
$$;

-- A function only so that its plan is kept, as an idle worker calls it all the time.
CREATE FUNCTION @.claim_due(queues text[], agents text[], whose text, tree text, most bigint, now_ms bigint,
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
    UPDATE @.runs SET due_ms = until_ms, since_ms = now_ms WHERE journal = ANY (ids);
    RETURN ARRAY(SELECT name FROM @.journals WHERE id = ANY (ids) ORDER BY array_position(ids, id));
END
$$;

-- Compares and appends, for each of `requests`. A write's entries are a slice of `envelopes` and `payloads`, and a memo's
-- seal and reply are one item of each. A batch of chunks or a notice is one of `payloads`.
-- Returns which requests have been made, now or by an earlier try.
CREATE OR REPLACE FUNCTION @.append(names text[], requests jsonb, envelopes bytea[], payloads bytea[])
RETURNS boolean[]
LANGUAGE plpgsql SET lock_timeout = '10s' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    made boolean[] := '{}';
    request jsonb; own bigint; writes jsonb; memo jsonb; w jsonb; it jsonb;
    ids bigint[]; this bigint; length bigint; at bigint; fits boolean; was_made boolean; term bigint;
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
        FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
            w := writes -> n;
            SELECT id, len INTO this, length FROM @.journals WHERE name = w ->> 'name' FOR UPDATE;
            fits := length IS NOT DISTINCT FROM (w ->> 'expect')::bigint;
            EXIT WHEN NOT fits;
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
            PERFORM FROM @.memos WHERE key = decode(memo ->> 'key', 'hex') FOR UPDATE;
            fits := NOT FOUND;
        END IF;
        IF NOT fits THEN
            -- An earlier try has left its token in the memo and in every entry. The write that does not fit may have no
            -- entries, so all are looked at.
            PERFORM FROM @.memos WHERE key = decode(memo ->> 'key', 'hex') AND token = own FOR UPDATE;
            was_made := FOUND;
            FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
                EXIT WHEN was_made;
                w := writes -> n;
                SELECT id INTO this FROM @.journals WHERE name = w ->> 'name' FOR UPDATE;
                PERFORM FROM @.entries WHERE journal = this AND seq = (w -> 'at')::bigint AND token = own;
                was_made := FOUND;
            END LOOP;
            made := made || was_made;
            CONTINUE;
        END IF;
        made := made || true;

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
                INSERT INTO @.runs AS old (journal, agent, queue, starter, status, waits, due_ms, root, spent, since_ms)
                VALUES (this, it ->> 'agent', it ->> 'queue', it ->> 'starter', it ->> 'status', it ->> 'waits',
                    (it ->> 'due')::bigint, it ->> 'root', it ->> 'spent', (it ->> 'since')::bigint)
                ON CONFLICT (journal) DO UPDATE SET agent = excluded.agent, queue = excluded.queue,
                    status = excluded.status, waits = excluded.waits, spent = excluded.spent,
                    expires_ms = CASE WHEN (it -> 'leased')::boolean THEN old.expires_ms END,
                    executing = CASE WHEN (it -> 'leased')::boolean THEN old.executing END,
                    due_ms = CASE WHEN (it -> 'leased')::boolean AND excluded.due_ms IS NOT NULL
                        THEN coalesce(old.expires_ms, excluded.due_ms) ELSE excluded.due_ms END,
                    since_ms = CASE WHEN (it -> 'leased')::boolean AND old.expires_ms IS NOT NULL
                        THEN old.since_ms ELSE excluded.since_ms END;
            END IF;
            it := w -> 'lease';
            IF it IS NOT NULL THEN
                at := @.now_ms() + (it -> 'ttl_ms')::bigint;
                UPDATE @.runs SET epoch = (it -> 'epoch')::bigint, expires_ms = at, executing = NULL,
                    due_ms = CASE WHEN due_ms IS NOT NULL THEN at END, since_ms = at - (it -> 'ttl_ms')::bigint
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
