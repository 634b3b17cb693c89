BEGIN TRANSACTION;
CREATE TABLE catalog_entries (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	version BIGINT DEFAULT '0' NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
);
INSERT INTO "catalog_entries" VALUES('table_catalogs','lake',1,'{"name":"lake","type":"ICEBERG","access":{"shop":["*"]}}');
INSERT INTO "catalog_entries" VALUES('cluster','settings',1,'{"namespace":"shop","gcPaused":true,"declaredCatalogs":["lake"]}');
INSERT INTO "catalog_entries" VALUES('streams','shop/orders-topic-id-M8xH9QPAAh7_qbUFNbY96g',2,'{"namespace":"shop","name":"orders-topic-id-M8xH9QPAAh7_qbUFNbY96g","id":"M8xH9QPAAh7_qbUFNbY96g","topic":"orders","logIds":[1],"config":{"retention.ms":"-1","lakestream.profile":"LowLatency"},"schema":{"type":"JSON_SCHEMA","definition":"{\"type\": \"object\", \"properties\": {\"id\": {\"type\": \"integer\"}}}","framing":"None"},"properties":{"lakestream.source.logical.name":"orders"},"policy":{"catalogRef":"lake"},"owner":{"name":"orders","configKeys":["retention.ms"],"fields":["schema"],"policy":"orders"},"version":2}');
INSERT INTO "catalog_entries" VALUES('namespaces','shop',1,'{"name":"shop"}');
CREATE TABLE cluster (
	id BIGINT NOT NULL, 
	format BIGINT DEFAULT '0' NOT NULL, 
	watermark BIGINT DEFAULT '0' NOT NULL, 
	catalog_version BIGINT DEFAULT '0' NOT NULL, 
	catalog_removal_version BIGINT DEFAULT '0' NOT NULL, 
	next_log_id BIGINT DEFAULT '0' NOT NULL, 
	next_producer_id BIGINT DEFAULT '0' NOT NULL, 
	cluster_id TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "cluster" VALUES(1,1,3,2,0,2,1,'d4193d37ffc84c4db0f6c952bf527b39');
CREATE TABLE cursors (
	log_id BIGINT NOT NULL, 
	name TEXT NOT NULL, 
	mark_delete BIGINT DEFAULT '0' NOT NULL, 
	state TEXT NOT NULL, 
	PRIMARY KEY (log_id, name)
);
INSERT INTO "cursors" VALUES(1,'audit',2,'{"markDelete":2}');
CREATE TABLE group_clock (
	id INTEGER NOT NULL, 
	ticked_at BIGINT NOT NULL, 
	resumed_at BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE group_members (
	id TEXT NOT NULL, 
	group_name TEXT NOT NULL, 
	instance_id TEXT, 
	session_timeout_ms INTEGER, 
	heard_at BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE group_offsets (
	group_name TEXT NOT NULL, 
	log_id BIGINT NOT NULL, 
	position BIGINT NOT NULL, 
	leader_epoch INTEGER NOT NULL, 
	note BLOB NOT NULL, 
	committed_at BIGINT NOT NULL, 
	retention_ms BIGINT NOT NULL, 
	connection_id BIGINT NOT NULL, 
	PRIMARY KEY (group_name, log_id)
);
INSERT INTO "group_offsets" VALUES('billing',1,2,-1,X'',1798190317961,604800000,553705563040681648);
CREATE TABLE groups (
	name TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	state TEXT NOT NULL, 
	protocol_type TEXT NOT NULL, 
	generation INTEGER NOT NULL, 
	revision BIGINT NOT NULL, 
	changed_at BIGINT NOT NULL, 
	due_at BIGINT, 
	document BLOB NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "groups" VALUES('billing','shop','Empty','',0,8327045000138108497,1798190317955,NULL,X'8BA96E616D657370616365A473686F70A57374617465A5456D707479AA67656E65726174696F6E00AD70726F746F636F6C5F74797065A0A870726F746F636F6CC0A66C6561646572A0A76D656D6265727380A7696E766974656480A861737369676E6564C2B070686173655F737461727465645F617400AF676174686572696E675F756E74696CC0');
CREATE TABLE iceberg_pointers (
	namespace TEXT NOT NULL, 
	name TEXT NOT NULL, 
	metadata_key TEXT NOT NULL, 
	stream_namespace TEXT NOT NULL, 
	topic TEXT NOT NULL, 
	PRIMARY KEY (namespace, name)
);
INSERT INTO "iceberg_pointers" VALUES('shop','orders_dlt','tables/iceberg/shop/orders_dlt-3c377daca774/metadata/00001-fd53ce47-6c14-4202-8b91-4390cbeaa7f0.metadata.json','shop','orders');
INSERT INTO "iceberg_pointers" VALUES('shop','orders','tables/iceberg/shop/orders-96c991060f82/metadata/00001-e41eed5e-c9fc-406c-8de4-c112fe5c6636.metadata.json','shop','orders');
CREATE TABLE lakestream_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT lakestream_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "lakestream_version" VALUES('0005');
CREATE TABLE leases (
	name TEXT NOT NULL, 
	expires BIGINT DEFAULT '0' NOT NULL, 
	token TEXT NOT NULL, 
	PRIMARY KEY (name)
);
CREATE TABLE log_index (
	log_id BIGINT NOT NULL, 
	end_offset BIGINT NOT NULL, 
	start_offset BIGINT DEFAULT '0' NOT NULL, 
	tier BIGINT DEFAULT '0' NOT NULL, 
	records BIGINT DEFAULT '0' NOT NULL, 
	size BIGINT DEFAULT '0' NOT NULL, 
	max_timestamp BIGINT DEFAULT '0' NOT NULL, 
	first_append_time BIGINT DEFAULT '0' NOT NULL, 
	append_time BIGINT DEFAULT '0' NOT NULL, 
	checksum BIGINT DEFAULT '0' NOT NULL, 
	log_append_time BOOLEAN NOT NULL, 
	object_key TEXT, 
	extents BLOB NOT NULL, 
	row_groups BLOB NOT NULL, 
	inline BLOB, 
	PRIMARY KEY (log_id, end_offset)
);
INSERT INTO "log_index" VALUES(1,3,0,2,3,141,1798190317635,1798190317724,1798190317724,296945671,0,'compacted/1/1798190318290-b2fb65d91ee84b589ac4.parquet',X'00000000000002830000040C',X'000000000000000300000003000000000000008D0000000000000085000001A2AC7EC043000001A2AC7EC09C000000000000000000000283E19B497E',NULL);
INSERT INTO "log_index" VALUES(1,4,3,0,1,98,1767225600000,1798190333989,1798190333989,1845244500,0,'wal/1798190333951-803f227db1c1433cb6a6',X'000000000000001C00000062',X'',NULL);
INSERT INTO "log_index" VALUES(1,5,4,1,1,77,1798190334213,1798190334217,1798190334217,2923976510,0,NULL,X'',X'',X'0000000000000000000000410000000002A450493B000000000000000001A2AC7F0105000001A2AC7F0105FFFFFFFFFFFFFFFFFFFFFFFFFFFF000000011E00000001127B226964223A20347D00');
CREATE TABLE logs (
	id BIGINT NOT NULL, 
	state BIGINT DEFAULT '0' NOT NULL, 
	start_offset BIGINT DEFAULT '0' NOT NULL, 
	end_offset BIGINT DEFAULT '0' NOT NULL, 
	compacted_offset BIGINT DEFAULT '0' NOT NULL, 
	materialized_offset BIGINT DEFAULT '0' NOT NULL, 
	merged_offset BIGINT DEFAULT '0' NOT NULL, 
	cleaned_offset BIGINT DEFAULT '0' NOT NULL, 
	tombstone_offset BIGINT DEFAULT '0' NOT NULL, 
	tombstone_time BIGINT DEFAULT '0' NOT NULL, 
	append_time BIGINT DEFAULT '0' NOT NULL, 
	appended_bytes BIGINT DEFAULT '0' NOT NULL, 
	waiting_bytes BIGINT DEFAULT '0' NOT NULL, 
	waiting_since BIGINT DEFAULT '0' NOT NULL, 
	inline_bytes BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "logs" VALUES(1,0,0,5,3,3,3,0,0,0,1798190334217,316,175,1798190333989,77);
CREATE TABLE materializations (
	stream_id TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	state TEXT NOT NULL, 
	due BIGINT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (stream_id)
);
INSERT INTO "materializations" VALUES('M8xH9QPAAh7_qbUFNbY96g','c6c3f366ab939a9befdc63b86371cb5d','RUNNING',1798193932954,'{"table":"lake.shop.orders","target":"35d577efc6145c265540c6b945d6a0ab","generation":"05db15b5aec0","startRule":"EARLIEST 0","origin":{"0":0},"offsets":{"0":3},"version":1798190327415,"state":"RUNNING","deadLetters":1,"lastCommitMs":1798190330757}');
CREATE TABLE members (
	id TEXT NOT NULL, 
	expires BIGINT DEFAULT '0' NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE objects (
	"key" TEXT NOT NULL, 
	state BIGINT DEFAULT '0' NOT NULL, 
	since BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "objects" VALUES('wal/1798190317652-c2d1b21adbad4ad3ac5f',0,1798190317724);
INSERT INTO "objects" VALUES('compacted/1/1798190318290-b2fb65d91ee84b589ac4.parquet',0,1798190319973);
INSERT INTO "objects" VALUES('wal/1798190333951-803f227db1c1433cb6a6',0,1798190333989);
CREATE TABLE producers (
	log_id BIGINT NOT NULL, 
	producer_id BIGINT NOT NULL, 
	epoch BIGINT DEFAULT '0' NOT NULL, 
	append_time BIGINT DEFAULT '0' NOT NULL, 
	batches BLOB NOT NULL, 
	PRIMARY KEY (log_id, producer_id)
);
INSERT INTO "producers" VALUES(1,9,0,1798190333989,X'00000000000000010000000000000003000001A2AC7F0025');
CREATE TABLE registry_defaults (
	namespace TEXT NOT NULL, 
	compatibility TEXT NOT NULL, 
	PRIMARY KEY (namespace)
);
CREATE TABLE registry_references (
	schema_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	subject TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	PRIMARY KEY (schema_id, position)
);
CREATE TABLE registry_schemas (
	id INTEGER NOT NULL, 
	fingerprint TEXT NOT NULL, 
	format TEXT NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (fingerprint)
);
INSERT INTO "registry_schemas" VALUES(1,'33d8587521444275eb5f9e6ab5cc579dc8acbb9b7938014722ea22d0eecc39f1','JSON','{"type": "object", "properties": {"id": {"type": "integer"}}}');
CREATE TABLE registry_state (
	id INTEGER NOT NULL, 
	last_schema_id INTEGER NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "registry_state" VALUES(1,1);
CREATE TABLE registry_subjects (
	name TEXT NOT NULL, 
	namespace TEXT, 
	compatibility TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "registry_subjects" VALUES('orders-value','shop',NULL);
CREATE TABLE registry_versions (
	subject TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	schema_id INTEGER NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	PRIMARY KEY (subject, version)
);
INSERT INTO "registry_versions" VALUES('orders-value',1,1,0);
CREATE TABLE table_catalog_checks (
	name TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	failure TEXT NOT NULL, 
	since BIGINT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "table_catalog_checks" VALUES('lake','aeb69c464097888ce6b34d8c344f30ca','',1798190326685);
CREATE TABLE writers (
	id TEXT NOT NULL, 
	sequence BIGINT DEFAULT '0' NOT NULL, 
	commit_time BIGINT DEFAULT '0' NOT NULL, 
	outcomes BLOB NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "writers" VALUES('08aa8689876b435f863ba4101f95b3c4',1,1798190317724,X'000000000000000000000001A2AC7EC09C0000000000000000');
INSERT INTO "writers" VALUES('21b0ec0f5f2a4d94a7228dbb64b54b85',1,1798190333989,X'000000000000000003000001A2AC7F00250000000000000000');
INSERT INTO "writers" VALUES('cb7e12f9823b441fb4f17bcb2e81deb1',1,1798190334217,X'000000000000000004000001A2AC7F01090000000000000000');
CREATE INDEX catalog_entries_version ON catalog_entries (version);
CREATE INDEX log_index_object ON log_index (object_key);
CREATE INDEX ix_groups_due_at ON groups (due_at);
CREATE INDEX ix_groups_namespace ON groups (namespace);
CREATE INDEX ix_group_members_group_name ON group_members (group_name);
CREATE INDEX registry_references_target ON registry_references (subject, version);
CREATE INDEX registry_versions_schema ON registry_versions (schema_id);
COMMIT;
