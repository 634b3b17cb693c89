\restrict 2MQiqAidfKamS0Gaofu8UXQSHAabINs42umbYIOcmNWTOUs4AbcNhuEi0fdg7v4
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.catalog_entries (
    kind text NOT NULL,
    key text NOT NULL,
    version bigint DEFAULT '0'::bigint NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.cluster (
    id bigint NOT NULL,
    format bigint DEFAULT '0'::bigint NOT NULL,
    watermark bigint DEFAULT '0'::bigint NOT NULL,
    catalog_version bigint DEFAULT '0'::bigint NOT NULL,
    catalog_removal_version bigint DEFAULT '0'::bigint NOT NULL,
    next_log_id bigint DEFAULT '0'::bigint NOT NULL,
    next_producer_id bigint DEFAULT '0'::bigint NOT NULL,
    cluster_id text NOT NULL
);
CREATE TABLE public.cursors (
    log_id bigint NOT NULL,
    name text NOT NULL,
    mark_delete bigint DEFAULT '0'::bigint NOT NULL,
    state text NOT NULL
);
CREATE TABLE public.group_clock (
    id integer NOT NULL,
    ticked_at bigint NOT NULL,
    resumed_at bigint NOT NULL
);
CREATE TABLE public.group_members (
    id text NOT NULL,
    group_name text NOT NULL,
    instance_id text,
    session_timeout_ms integer,
    heard_at bigint NOT NULL
)
WITH (fillfactor='50');
CREATE TABLE public.group_offsets (
    group_name text NOT NULL,
    log_id bigint NOT NULL,
    "position" bigint NOT NULL,
    leader_epoch integer NOT NULL,
    note bytea NOT NULL,
    committed_at bigint NOT NULL,
    retention_ms bigint NOT NULL,
    connection_id bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE public.groups (
    name text NOT NULL,
    namespace text NOT NULL,
    state text NOT NULL,
    protocol_type text NOT NULL,
    generation integer NOT NULL,
    revision bigint NOT NULL,
    changed_at bigint NOT NULL,
    due_at bigint,
    document bytea NOT NULL
);
CREATE TABLE public.iceberg_pointers (
    namespace text NOT NULL,
    name text NOT NULL,
    metadata_key text NOT NULL,
    stream_namespace text NOT NULL,
    topic text NOT NULL
);
CREATE TABLE public.lakestream_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.leases (
    name text NOT NULL,
    expires bigint DEFAULT '0'::bigint NOT NULL,
    token text NOT NULL
);
CREATE TABLE public.log_index (
    log_id bigint NOT NULL,
    end_offset bigint NOT NULL,
    start_offset bigint DEFAULT '0'::bigint NOT NULL,
    tier bigint DEFAULT '0'::bigint NOT NULL,
    records bigint DEFAULT '0'::bigint NOT NULL,
    size bigint DEFAULT '0'::bigint NOT NULL,
    max_timestamp bigint DEFAULT '0'::bigint NOT NULL,
    first_append_time bigint DEFAULT '0'::bigint NOT NULL,
    append_time bigint DEFAULT '0'::bigint NOT NULL,
    checksum bigint DEFAULT '0'::bigint NOT NULL,
    log_append_time boolean NOT NULL,
    object_key text,
    extents bytea NOT NULL,
    row_groups bytea NOT NULL,
    inline bytea
);
CREATE TABLE public.logs (
    id bigint NOT NULL,
    state bigint DEFAULT '0'::bigint NOT NULL,
    start_offset bigint DEFAULT '0'::bigint NOT NULL,
    end_offset bigint DEFAULT '0'::bigint NOT NULL,
    compacted_offset bigint DEFAULT '0'::bigint NOT NULL,
    materialized_offset bigint DEFAULT '0'::bigint NOT NULL,
    merged_offset bigint DEFAULT '0'::bigint NOT NULL,
    cleaned_offset bigint DEFAULT '0'::bigint NOT NULL,
    tombstone_offset bigint DEFAULT '0'::bigint NOT NULL,
    tombstone_time bigint DEFAULT '0'::bigint NOT NULL,
    append_time bigint DEFAULT '0'::bigint NOT NULL,
    appended_bytes bigint DEFAULT '0'::bigint NOT NULL,
    waiting_bytes bigint DEFAULT '0'::bigint NOT NULL,
    waiting_since bigint DEFAULT '0'::bigint NOT NULL,
    inline_bytes bigint DEFAULT '0'::bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE public.materializations (
    stream_id text NOT NULL,
    settings text NOT NULL,
    state text NOT NULL,
    due bigint NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.members (
    id text NOT NULL,
    expires bigint DEFAULT '0'::bigint NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.objects (
    key text NOT NULL,
    state bigint DEFAULT '0'::bigint NOT NULL,
    since bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.producers (
    log_id bigint NOT NULL,
    producer_id bigint NOT NULL,
    epoch bigint DEFAULT '0'::bigint NOT NULL,
    append_time bigint DEFAULT '0'::bigint NOT NULL,
    batches bytea NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE public.registry_defaults (
    namespace text NOT NULL,
    compatibility text NOT NULL
);
CREATE TABLE public.registry_references (
    schema_id integer NOT NULL,
    "position" integer NOT NULL,
    name text NOT NULL,
    subject text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE public.registry_schemas (
    id integer NOT NULL,
    fingerprint text NOT NULL,
    format text NOT NULL,
    text text NOT NULL
);
CREATE TABLE public.registry_state (
    id integer NOT NULL,
    last_schema_id integer NOT NULL
);
CREATE TABLE public.registry_subjects (
    name text NOT NULL,
    namespace text,
    compatibility text
);
CREATE TABLE public.registry_versions (
    subject text NOT NULL,
    version integer NOT NULL,
    schema_id integer NOT NULL,
    deleted boolean NOT NULL
);
CREATE TABLE public.table_catalog_checks (
    name text NOT NULL,
    settings text NOT NULL,
    failure text NOT NULL,
    since bigint NOT NULL
);
CREATE TABLE public.writers (
    id text NOT NULL,
    sequence bigint DEFAULT '0'::bigint NOT NULL,
    commit_time bigint DEFAULT '0'::bigint NOT NULL,
    outcomes bytea NOT NULL
)
WITH (fillfactor='70');
COPY public.catalog_entries (kind, key, version, body) FROM stdin;
table_catalogs	lake	1	{"name":"lake","type":"ICEBERG","access":{"shop":["*"]}}
cluster	settings	1	{"namespace":"shop","gcPaused":true,"declaredCatalogs":["lake"]}
namespaces	shop	1	{"name":"shop"}
streams	shop/orders-topic-id-rNoW1WPHuil115E7U7sKTQ	2	{"namespace":"shop","name":"orders-topic-id-rNoW1WPHuil115E7U7sKTQ","id":"rNoW1WPHuil115E7U7sKTQ","topic":"orders","logIds":[1],"config":{"retention.ms":"-1","lakestream.profile":"LowLatency"},"schema":{"type":"JSON_SCHEMA","definition":"{\\"type\\": \\"object\\", \\"properties\\": {\\"id\\": {\\"type\\": \\"integer\\"}}}","framing":"None"},"properties":{"lakestream.source.logical.name":"orders"},"policy":{"catalogRef":"lake"},"owner":{"name":"orders","configKeys":["retention.ms"],"fields":["schema"],"policy":"orders"},"version":2}
\.
COPY public.cluster (id, format, watermark, catalog_version, catalog_removal_version, next_log_id, next_producer_id, cluster_id) FROM stdin;
1	1	3	2	0	2	1	b1254f3d6dbf4727968e57a6542c6905
\.
COPY public.cursors (log_id, name, mark_delete, state) FROM stdin;
1	audit	2	{"markDelete":2}
\.
COPY public.group_clock (id, ticked_at, resumed_at) FROM stdin;
\.
COPY public.group_members (id, group_name, instance_id, session_timeout_ms, heard_at) FROM stdin;
\.
COPY public.group_offsets (group_name, log_id, "position", leader_epoch, note, committed_at, retention_ms, connection_id) FROM stdin;
billing	1	2	-1	\\x	1798190344601	604800000	8631411198575241981
\.
COPY public.groups (name, namespace, state, protocol_type, generation, revision, changed_at, due_at, document) FROM stdin;
billing	shop	Empty		0	3723128515830596884	1798190344579	\N	\\x8ba96e616d657370616365a473686f70a57374617465a5456d707479aa67656e65726174696f6e00ad70726f746f636f6c5f74797065a0a870726f746f636f6cc0a66c6561646572a0a76d656d6265727380a7696e766974656480a861737369676e6564c2b070686173655f737461727465645f617400af676174686572696e675f756e74696cc0
\.
COPY public.iceberg_pointers (namespace, name, metadata_key, stream_namespace, topic) FROM stdin;
shop	orders_dlt	tables/iceberg/shop/orders_dlt-12fde02c6288/metadata/00001-cc47411a-5867-4ff0-96c6-efcfcf6b6dfa.metadata.json	shop	orders
shop	orders	tables/iceberg/shop/orders-4695c012bc79/metadata/00001-45b9fbda-67a8-4220-8851-78eca6c4bb81.metadata.json	shop	orders
\.
COPY public.lakestream_version (version_num) FROM stdin;
0005
\.
COPY public.leases (name, expires, token) FROM stdin;
\.
COPY public.log_index (log_id, end_offset, start_offset, tier, records, size, max_timestamp, first_append_time, append_time, checksum, log_append_time, object_key, extents, row_groups, inline) FROM stdin;
1	3	0	2	3	141	1798190344305	1798190344402	1798190344402	4254079208	f	compacted/1/1798190344947-6a1245588eaa4ec084a9.parquet	\\x00000000000002730000040c	\\x000000000000000300000003000000000000008d0000000000000085000001a2ac7f2871000001a2ac7f28d200000000000000000000027337e6626a	\N
1	4	3	0	1	98	1767225600000	1798190366588	1798190366588	1845244500	f	wal/1798190366528-f03f9de06bc14fa49d97	\\x000000000000001c00000062	\\x	\N
1	5	4	1	1	77	1798190366721	1798190366727	1798190366727	2984686569	f	\N	\\x	\\x	\\x00000000000000000000004100000000026bad134b000000000000000001a2ac7f8001000001a2ac7f8001ffffffffffffffffffffffffffff000000011e00000001127b226964223a20347d00
\.
COPY public.logs (id, state, start_offset, end_offset, compacted_offset, materialized_offset, merged_offset, cleaned_offset, tombstone_offset, tombstone_time, append_time, appended_bytes, waiting_bytes, waiting_since, inline_bytes) FROM stdin;
1	0	0	5	3	3	3	0	0	0	1798190366727	316	175	1798190366588	77
\.
COPY public.materializations (stream_id, settings, state, due, body) FROM stdin;
rNoW1WPHuil115E7U7sKTQ	c6c3f366ab939a9befdc63b86371cb5d	RUNNING	1798193964839	{"table":"lake.shop.orders","target":"35d577efc6145c265540c6b945d6a0ab","generation":"091c76882eeb","startRule":"EARLIEST 0","origin":{"0":0},"offsets":{"0":3},"version":1798190358128,"state":"RUNNING","deadLetters":1,"lastCommitMs":1798190362105}
\.
COPY public.members (id, expires, body) FROM stdin;
\.
COPY public.objects (key, state, since) FROM stdin;
wal/1798190344324-78e791be45044755882f	0	1798190344402
compacted/1/1798190344947-6a1245588eaa4ec084a9.parquet	0	1798190346264
wal/1798190366528-f03f9de06bc14fa49d97	0	1798190366588
\.
COPY public.producers (log_id, producer_id, epoch, append_time, batches) FROM stdin;
1	9	0	1798190366588	\\x00000000000000010000000000000003000001a2ac7f7f7c
\.
COPY public.registry_defaults (namespace, compatibility) FROM stdin;
\.
COPY public.registry_references (schema_id, "position", name, subject, version) FROM stdin;
\.
COPY public.registry_schemas (id, fingerprint, format, text) FROM stdin;
1	33d8587521444275eb5f9e6ab5cc579dc8acbb9b7938014722ea22d0eecc39f1	JSON	{"type": "object", "properties": {"id": {"type": "integer"}}}
\.
COPY public.registry_state (id, last_schema_id) FROM stdin;
1	1
\.
COPY public.registry_subjects (name, namespace, compatibility) FROM stdin;
orders-value	shop	\N
\.
COPY public.registry_versions (subject, version, schema_id, deleted) FROM stdin;
orders-value	1	1	f
\.
COPY public.table_catalog_checks (name, settings, failure, since) FROM stdin;
lake	aeb69c464097888ce6b34d8c344f30ca		1798190355877
\.
COPY public.writers (id, sequence, commit_time, outcomes) FROM stdin;
f42ac4b7a39147d0ab72500f53967e65	1	1798190344402	\\x000000000000000000000001a2ac7f28d20000000000000000
1d5da6c34d0c49fe9279b3a58a73e0f7	1	1798190366588	\\x000000000000000003000001a2ac7f7f7c0000000000000000
8a67449460f64746b50af079e86103eb	1	1798190366727	\\x000000000000000004000001a2ac7f80070000000000000000
\.
ALTER TABLE ONLY public.catalog_entries
    ADD CONSTRAINT catalog_entries_pkey PRIMARY KEY (kind, key);
ALTER TABLE ONLY public.cluster
    ADD CONSTRAINT cluster_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.cursors
    ADD CONSTRAINT cursors_pkey PRIMARY KEY (log_id, name);
ALTER TABLE ONLY public.group_clock
    ADD CONSTRAINT group_clock_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.group_members
    ADD CONSTRAINT group_members_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.group_offsets
    ADD CONSTRAINT group_offsets_pkey PRIMARY KEY (group_name, log_id);
ALTER TABLE ONLY public.groups
    ADD CONSTRAINT groups_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.iceberg_pointers
    ADD CONSTRAINT iceberg_pointers_pkey PRIMARY KEY (namespace, name);
ALTER TABLE ONLY public.lakestream_version
    ADD CONSTRAINT lakestream_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.log_index
    ADD CONSTRAINT log_index_pkey PRIMARY KEY (log_id, end_offset);
ALTER TABLE ONLY public.logs
    ADD CONSTRAINT logs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.materializations
    ADD CONSTRAINT materializations_pkey PRIMARY KEY (stream_id);
ALTER TABLE ONLY public.members
    ADD CONSTRAINT members_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.objects
    ADD CONSTRAINT objects_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.producers
    ADD CONSTRAINT producers_pkey PRIMARY KEY (log_id, producer_id);
ALTER TABLE ONLY public.registry_defaults
    ADD CONSTRAINT registry_defaults_pkey PRIMARY KEY (namespace);
ALTER TABLE ONLY public.registry_references
    ADD CONSTRAINT registry_references_pkey PRIMARY KEY (schema_id, "position");
ALTER TABLE ONLY public.registry_schemas
    ADD CONSTRAINT registry_schemas_fingerprint_key UNIQUE (fingerprint);
ALTER TABLE ONLY public.registry_schemas
    ADD CONSTRAINT registry_schemas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.registry_state
    ADD CONSTRAINT registry_state_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.registry_subjects
    ADD CONSTRAINT registry_subjects_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.registry_versions
    ADD CONSTRAINT registry_versions_pkey PRIMARY KEY (subject, version);
ALTER TABLE ONLY public.table_catalog_checks
    ADD CONSTRAINT table_catalog_checks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.writers
    ADD CONSTRAINT writers_pkey PRIMARY KEY (id);
CREATE INDEX catalog_entries_version ON public.catalog_entries USING btree (version);
CREATE INDEX ix_group_members_group_name ON public.group_members USING btree (group_name);
CREATE INDEX ix_groups_due_at ON public.groups USING btree (due_at);
CREATE INDEX ix_groups_namespace ON public.groups USING btree (namespace);
CREATE INDEX log_index_object ON public.log_index USING btree (object_key);
CREATE INDEX registry_references_target ON public.registry_references USING btree (subject, version);
CREATE INDEX registry_versions_schema ON public.registry_versions USING btree (schema_id);
\unrestrict 2MQiqAidfKamS0Gaofu8UXQSHAabINs42umbYIOcmNWTOUs4AbcNhuEi0fdg7v4
