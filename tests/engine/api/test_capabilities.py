import msgspec
import pytest

from lakestream.api.capabilities import refused_in_catalog, refused_in_policy, secrets_in
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.resolution import resolve
from lakestream.api.streams import Stream
from lakestream_operator.codegen import sink_matrix


def policy(**fields):
    return msgspec.convert(fields, MaterializationPolicy)


def keyed_and_sorted_by(column):
    order = [{"column": column, "direction": "ASC", "nullsFirst": False}]
    return {"primaryKey": ["id"], "framework": {"writeMode": "UPSERT"}, "table": {"sortBy": order}}


def partition(transform, **more):
    return {"table": {"partitionBy": [{"column": "c", "transform": transform, **more}]}}


@pytest.mark.parametrize(
    ("sink", "fields", "refused"),
    [
        ("ICEBERG", {}, []),
        ("ICEBERG", {"evolution": {"narrowType": False}}, []),
        ("ICEBERG", {"evolution": {"narrowType": True}}, ["evolution.narrowType"]),
        ("ICEBERG", {"framework": {"startOffset": 0}}, ["framework.startOffset"]),
        ("ICEBERG", {"framework": {"startPosition": "OFFSET"}}, ["framework.startOffset"]),
        (
            "ICEBERG",
            {"framework": {"startPosition": "TIMESTAMP", "startTimestamp": "2026-01-01T00:00"}},
            ["framework.startTimestamp"],
        ),
        ("ICEBERG", {"framework": {"cdc": {"format": "FLAT"}}}, ["framework.cdc.format"]),
        ("ICEBERG", {"framework": {"writeMode": "UPSERT"}}, ["primaryKey"]),
        ("ICEBERG", {"framework": {"writeMode": "CDC"}}, []),
        ("ICEBERG", {"framework": {"writeMode": "CDC", "cdc": {"format": "FLAT"}}}, ["primaryKey"]),
        ("ICEBERG", {"primaryKey": ["a", "a"]}, ["primaryKey"]),
        ("ICEBERG", {"primaryKey": ["__offset"]}, ["primaryKey"]),
        (
            "ICEBERG",
            {"framework": {"errorHandling": {"mode": "SKIP", "dlqTopic": "t"}}},
            ["framework.errorHandling.dlqTopic"],
        ),
        ("ICEBERG", {"framework": {"commit": {"batchSize": 0}}}, ["framework.commit.batchSize"]),
        ("ICEBERG", partition("BUCKET", parameter="16"), []),
        ("ICEBERG", partition("BUCKET", parameter="0"), ["table.partitionBy[0].parameter"]),
        ("ICEBERG", partition("DAY", parameter="1"), ["table.partitionBy[0].parameter"]),
        ("ICEBERG", partition("EXPRESSION", parameter="now()"), ["table.partitionBy[0].parameter"]),
        (
            "ICEBERG",
            {"connectionOverrides": {"py-io-impl": "x"}},
            ["connectionOverrides.py-io-impl"],
        ),
        ("DELTA", {"table": {"retention": {"maxSnapshots": 5}}}, ["table.retention.maxSnapshots"]),
        ("CLICKHOUSE", {"table": {"compression": "GZIP"}}, ["table.compression"]),
        ("CLICKHOUSE", keyed_and_sorted_by("id"), []),
        ("CLICKHOUSE", keyed_and_sorted_by("v"), ["table.sortBy"]),
        ("ICEBERG", keyed_and_sorted_by("v"), []),
        ("NONE", {"catalogRef": "none", "primaryKey": ["id"]}, ["primaryKey"]),
        ("THIRD_PARTY", {"evolution": {"narrowType": True}}, []),
    ],
)
def test_refused_fields_are_named(sink, fields, refused):
    assert [refusal.field for refusal in refused_in_policy(sink, policy(**fields))] == refused


@pytest.mark.parametrize(
    "own", [{"framework": {"startPosition": "LATEST"}}, {"catalogRef": "none"}]
)
def test_a_stream_may_leave_an_inherited_field_without_use(own):
    catalogs = {"lake": TableCatalog("lake", "ICEBERG"), "none": TableCatalog("none", "NONE")}
    baseline = policy(catalogRef="lake", framework={"startPosition": "OFFSET", "startOffset": 5})
    found = resolve(Stream("shop", "orders", policy=policy(**own)), baseline, catalogs)
    assert refused_in_policy(found.catalog.type, found.policy, policy(**own)) == []
    assert refused_in_policy(found.catalog.type, found.policy) != []


@pytest.mark.parametrize(
    ("catalog", "refused"),
    [
        (TableCatalog("c", "ICEBERG", {"uri": "https://h:1/a@b"}, secret_keys=("token",)), []),
        (TableCatalog("c", "ICEBERG", {"py-catalog-impl": "x"}), ["connection.py-catalog-impl"]),
        (TableCatalog("c", "ICEBERG", secret_keys=("py-io-impl",)), ["connectionFrom.py-io-impl"]),
        (TableCatalog("c", "ICEBERG", {"token": "hunter2"}), ["connection.token"]),
        (TableCatalog("c", "ICEBERG", {"uri": "postgresql://u:hunter2@h/d"}), ["connection.uri"]),
        (
            TableCatalog("c", "ICEBERG", {}, {"lakestream.claim": ""}),
            ["properties.lakestream.claim"],
        ),
        (TableCatalog("c", "CLICKHOUSE", {"host": "h"}), ["connection.host", "connection.dsn"]),
        (TableCatalog("c", "CLICKHOUSE", secret_keys=("dsn",)), []),
        (TableCatalog("c", "NONE", {}, {"a": "b"}), ["properties.a"]),
    ],
)
def test_refused_connection_keys_are_named_without_their_values(catalog, refused):
    found = refused_in_catalog(catalog)
    assert [refusal.field for refusal in found] == refused
    assert "hunter2" not in str(found)


def test_which_keys_are_secret():
    secret = [
        "password",
        "credential",
        "s3.secret-access-key",
        "AWS_SESSION_TOKEN",
        "adls.sas-token",
    ]
    secret += ["header.Authorization", "auth.oauth2.client_secret", "adls.account-key"]
    plain = ["user", "warehouse", "s3.access-key-id", "oauth2-server-uri", "token-refresh-enabled"]
    assert [key for key in secret + plain if secrets_in(key, "x")] == secret


def test_the_matrix_in_the_manual_is_current():
    assert sink_matrix.PAGE.read_text() == sink_matrix.current_page(), "run `make sink-matrix`"


def test_the_matrix_has_a_row_for_every_field():
    def names(struct, prefix=""):
        for field in struct.fields:
            inner = getattr(field.type, "types", [field.type])[0]
            if isinstance(inner, msgspec.inspect.StructType) and inner is not struct:
                yield from names(inner, f"{prefix}{field.encode_name}.")
            else:
                yield prefix + field.encode_name

    routing = ("catalogRef", "enabled", "topics", "tableNaming", "tableIdentifier")
    with_start_position = ("framework.startOffset", "framework.startTimestamp")
    covered = (*sink_matrix.FIELDS, *routing, *with_start_position)
    every = list(names(msgspec.inspect.type_info(MaterializationPolicy)))
    assert len(every) > 30
    assert [name for name in every if not name.startswith(covered)] == []
