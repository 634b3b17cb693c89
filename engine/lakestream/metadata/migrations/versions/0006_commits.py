"""The functions through which appends are committed on PostgreSQL.

The server keeps a function's plans, even behind a pooler. `metadata/log/append_postgresql.py` calls
them, and `metadata/primary_keys.py` says why each row is found by ORDER BY and LIMIT.

They may exist already: `pg_restore --clean` of an older dump drops only what that dump holds.
"""

from alembic import op

revision = "0006"
down_revision = "0005"

# Each statement then has one plan, whatever the statistics say.
_OPTIONS = """
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
"""

# Takes a commit's locks, and returns all that decides its outcomes. The ids are sorted.
_LOCK = f"""
CREATE OR REPLACE FUNCTION lakestream_lock_for_append(
    writer text, object_keys text[], log_ids bigint[], producer_logs bigint[], producer_ids bigint[]
) RETURNS json {_OPTIONS} AS $$
DECLARE
    heads json;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(writer, 0));
    SELECT json_agg(ARRAY[l.id, l.state, l.start_offset, l.end_offset, l.append_time]) INTO heads
    FROM unnest(log_ids) AS wanted(id), LATERAL (
        SELECT id, state, start_offset, end_offset, append_time FROM logs WHERE id = wanted.id
        ORDER BY end_offset DESC LIMIT 1 FOR UPDATE
    ) AS l;
    -- A statement of its own, so that it sees what the last holder of those locks wrote.
    RETURN json_build_array(
        (SELECT json_build_array(cluster_id, format, watermark) FROM cluster
         ORDER BY id DESC LIMIT 1),
        extract(epoch FROM clock_timestamp()) * 1000,
        (SELECT json_build_array(sequence, encode(outcomes, 'hex')) FROM writers WHERE id = writer
         ORDER BY sequence DESC LIMIT 1),
        ARRAY(SELECT key FROM objects WHERE key = ANY(object_keys)),
        heads,
        (SELECT json_agg(json_build_array(log, id, p.epoch, encode(p.batches, 'hex')))
         FROM unnest(producer_logs, producer_ids) AS wanted(log, id), LATERAL (
            SELECT epoch, batches FROM producers WHERE log_id = log AND producer_id = id
            ORDER BY append_time DESC LIMIT 1
         ) AS p)
    );
END $$
"""

# Writes a commit, and returns the time. Unless the caller has `locked`, what it says of the rows is
# a guess: if any of it is wrong, nothing is written and the result is null.
# Bytes are given as a position in `data` and a length, which is 0 for none.
_APPEND = f"""
CREATE OR REPLACE FUNCTION lakestream_append(
    locked boolean, known_cluster text, known_format bigint, known_watermark bigint,
    writer text, number bigint, now_ms bigint, outcomes_length int, object_keys text[],
    log_ids bigint[], states bigint[], starts bigint[], old_ends bigint[], old_times bigint[],
    new_ends bigint[], new_times bigint[], added_bytes bigint[], added_inline bigint[],
    producer_logs bigint[], producer_ids bigint[], old_epochs bigint[], old_at int[],
    old_lengths int[], new_epochs bigint[], producer_times bigint[], new_at int[],
    new_lengths int[],
    entry_logs bigint[], entry_starts bigint[], entry_ends bigint[], tiers bigint[], sizes bigint[],
    max_timestamps bigint[], entry_times bigint[], log_append_times boolean[], entry_keys text[],
    checksums bigint[], entry_at int[], entry_lengths int[],
    data bytea
) RETURNS float8 {_OPTIONS} SET lock_timeout = '2s' AS $$
DECLARE
    done bigint;
    clock float8;
    paired boolean;
    logs_fit boolean;
    producers_fit boolean;
    log_rows tid[];
    producer_rows tid[];
    to_update bigint;
    to_insert bigint;
    updated bigint;
BEGIN
    IF NOT locked THEN
        IF current_setting('transaction_read_only') = 'on'
            OR current_setting('transaction_isolation') <> 'read committed' THEN
            RETURN NULL;
        END IF;
        IF current_setting('synchronous_commit') = 'off' THEN
            PERFORM set_config('synchronous_commit', 'on', true);
        END IF;
        PERFORM pg_advisory_xact_lock(hashtextextended(writer, 0));
    END IF;

    SELECT array_agg(l.ctid ORDER BY w.id), count(*) = cardinality(log_ids) AND bool_and(
        (l.state, l.start_offset, l.end_offset, l.append_time) = (w.state, w.low, w.high, w.at)
    ) INTO log_rows, logs_fit
    FROM unnest(log_ids, states, starts, old_ends, old_times) AS w(id, state, low, high, at),
    LATERAL (
        SELECT ctid, state, start_offset, end_offset, append_time FROM logs WHERE id = w.id
        ORDER BY end_offset DESC LIMIT 1 FOR UPDATE
    ) AS l;

    IF cardinality(producer_ids) > 0 THEN
        SELECT array_agg(p.ctid ORDER BY w.log, w.id),
            bool_and(coalesce(
                p.epoch = w.epoch AND p.batches = substring(data, w.at, w.length), w.length = 0
            )),
            count(*) FILTER (WHERE w.new_length > 0 AND p.ctid IS NOT NULL),
            count(*) FILTER (WHERE w.new_length > 0 AND p.ctid IS NULL)
        INTO producer_rows, producers_fit, to_update, to_insert
        FROM unnest(producer_logs, producer_ids, old_epochs, old_at, old_lengths, new_lengths)
            AS w(log, id, epoch, at, length, new_length)
        LEFT JOIN LATERAL (
            SELECT ctid, epoch, batches FROM producers WHERE log_id = w.log AND producer_id = w.id
            ORDER BY append_time DESC LIMIT 1
        ) AS p ON true;
    END IF;

    SELECT sequence INTO done FROM writers WHERE id = writer ORDER BY sequence DESC LIMIT 1;
    clock := extract(epoch FROM clock_timestamp()) * 1000;
    IF NOT locked THEN
        SELECT cluster_id = known_cluster AND format = known_format AND watermark >= known_watermark
        INTO paired FROM cluster ORDER BY id DESC LIMIT 1;
        -- The time also keeps a statement that was held up from committing long after its caller
        -- gave up.
        IF (
            paired AND logs_fit AND coalesce(producers_fit, true) AND coalesce(done, 0) < number
            AND now_ms BETWEEN clock - 1000 AND clock + 20
        ) IS NOT TRUE THEN
            RETURN NULL;
        END IF;
    END IF;

    IF cardinality(object_keys) > 0 THEN
        -- This fails if GC has tombstoned one of them.
        INSERT INTO objects (key, state, since) SELECT unnest(object_keys), 0, now_ms;
    END IF;

    INSERT INTO log_index (
        log_id, start_offset, end_offset, tier, records, size, max_timestamp, first_append_time,
        append_time, log_append_time, object_key, checksum, row_groups, extents, inline
    )
    SELECT e.log, e.low, e.high, e.tier, e.high - e.low, e.size, e.newest, e.time, e.time,
        e.stamped, e.key, e.checksum, '',
        CASE WHEN e.key IS NULL THEN '' ELSE substring(data, e.at, e.length) END,
        CASE WHEN e.key IS NULL THEN substring(data, e.at, e.length) END
    FROM unnest(
        entry_logs, entry_starts, entry_ends, tiers, sizes, max_timestamps, entry_times,
        log_append_times, entry_keys, checksums, entry_at, entry_lengths
    ) AS e(log, low, high, tier, size, newest, time, stamped, key, checksum, at, length);

    UPDATE logs SET end_offset = w.high, append_time = w.time,
        appended_bytes = appended_bytes + w.size, waiting_bytes = waiting_bytes + w.size,
        waiting_since = CASE WHEN waiting_bytes = 0 THEN w.time ELSE waiting_since END,
        inline_bytes = inline_bytes + w.inline
    FROM unnest(log_rows, new_ends, new_times, added_bytes, added_inline)
        AS w(place, high, time, size, inline)
    WHERE logs.ctid = w.place AND w.size > 0;

    IF to_update > 0 THEN
        UPDATE producers
        SET epoch = w.epoch, append_time = w.time, batches = substring(data, w.at, w.length)
        FROM unnest(producer_rows, new_epochs, producer_times, new_at, new_lengths)
            AS w(place, epoch, time, at, length)
        WHERE producers.ctid = w.place AND w.length > 0;
        GET DIAGNOSTICS updated = ROW_COUNT;
        IF updated <> to_update THEN
            RAISE serialization_failure USING MESSAGE = 'a producer changed during the commit';
        END IF;
    END IF;
    IF to_insert > 0 THEN
        INSERT INTO producers (log_id, producer_id, epoch, append_time, batches)
        SELECT w.log, w.id, w.epoch, w.time, substring(data, w.at, w.length)
        FROM unnest(
            producer_rows, producer_logs, producer_ids, new_epochs, producer_times, new_at,
            new_lengths
        ) AS w(place, log, id, epoch, time, at, length)
        WHERE w.place IS NULL AND w.length > 0;
    END IF;

    UPDATE writers
    SET sequence = number, commit_time = now_ms, outcomes = substring(data, 1, outcomes_length)
    WHERE id = writer AND sequence = done;
    IF NOT FOUND THEN
        INSERT INTO writers (id, sequence, commit_time, outcomes)
        VALUES (writer, number, now_ms, substring(data, 1, outcomes_length));
    END IF;
    RETURN clock;
END $$
"""


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        for function in (_LOCK, _APPEND):
            connection.exec_driver_sql(function)
