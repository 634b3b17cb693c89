"""What `validate` says of a policy's `columns`, and what reaches the engine."""

import json

import msgspec
import pytest
import yaml

from lakestream.api import column_rules
from lakestream.api.capabilities import Capabilities, refused_in_policy
from lakestream.api.policy import ColumnHint, MaterializationPolicy, TableCatalog
from lakestream.api.resolution import resolve
from lakestream.api.streams import Namespace, Owner, SchemaType, Stream, StreamSchema
from lakestream.metadata.cluster.formats import needed_for
from lakestream.schemas.columns.names import RESERVED
from lakestream_operator.plan.dry_run import dry_run
from lakestream_operator.resources import parse
from tests.support.manifests import baseline, catalog, policy, stream

JSON = stream(schema={"type": "JSON"})
FIELDS = [
    {"name": "text", "type": "string"},
    {"name": "day", "type": {"type": "int", "logicalType": "date"}},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
]
RECORD = {"type": "record", "name": "Order", "fields": FIELDS}
AVRO = stream(schema={"type": "AVRO", "definition": json.dumps(RECORD)})
COLUMN = "spec.table.partitionBy[0].column"


def problems(*bodies):
    found = dry_run(map(parse, (catalog(), *bodies))).problems
    return [(p.field, p.message) for condition in found.values() for p in condition.problems]


def hints(**types):
    return [{"name": name, "type": type_} for name, type_ in types.items()]


def by(transform, column, **spec):
    return {"table": {"partitionBy": [{"column": column, "transform": transform}]}, **spec}


def engine_policy(**fields):
    return msgspec.convert({"catalogRef": "lake", **fields}, MaterializationPolicy)


@pytest.mark.parametrize(
    ("of", "spec", "field", "words"),
    [
        (JSON, {"columns": hints(a="varchar")}, "spec.columns[0].type", "'varchar' is not a type"),
        (JSON, {"columns": hints(a="decimal(39,2)")}, "spec.columns[0].type", "1 to 38 digits"),
        (JSON, {"columns": hints(a="int") * 2}, "spec.columns[1].name", "'a' already has a type"),
        (
            JSON,
            {"columns": hints(**{"a.b": "int"}, a="json")},
            "spec.columns[0].name",
            "inside 'a'",
        ),
        (JSON, {"columns": hints(**{"a..b": "int"})}, "spec.columns[0].name", "joined with dots"),
        (JSON, {"columns": hints(__key="string")}, "spec.columns[0].name", "metadata column"),
        (
            JSON,
            {"columns": [{"name": "a", "type": "long", "unit": "ms"}]},
            "spec.columns[0].unit",
            "long takes no unit",
        ),
        (JSON, by("DAY", "at"), COLUMN, "add {name: at, type: timestamptz} to columns"),
        (JSON, by("DAY", "at", columns=hints(at="string")), COLUMN, "'at' is of type string"),
        (JSON, by("HOUR", "at", columns=hints(at="date")), COLUMN, "HOUR needs a timestamp"),
        (JSON, by("DAY", "at", columns=hints(at="list<date>")), COLUMN, "of type list"),
        (JSON, by("DAY", "a.at", columns=hints(a="json")), COLUMN, "'a' is of type json"),
        (JSON, by("DAY", "__offset"), COLUMN, "of type long"),
        (AVRO, by("DAY", "text"), COLUMN, "declares 'text' as string; add {name: text,"),
        (AVRO, by("HOUR", "day"), COLUMN, "declares 'day' as date"),
        (JSON, {"defaultSchemaType": "JSON"}, "spec.defaultSchemaType", "namespace's baseline"),
        (JSON, {"primaryKey": ["__rescued"]}, "spec.primaryKey", "only fields of the value"),
    ],
)
def test_a_stream_s_policy_is_refused_by_name(of, spec, field, words):
    ((found, message),) = problems(baseline(), of, policy(**spec))
    assert found == field
    assert words in message


@pytest.mark.parametrize(
    ("bodies", "field", "words"),
    [
        ([baseline(defaultSchemaType="AVRO")], "spec.defaultSchemaType", "JSON"),
        ([baseline(defaultSchemaType="JSON", **by("DAY", "at"))], COLUMN, "{name: at,"),
        ([baseline(**by("DAY", "at")), JSON], "spec.schema", "the baseline's table.partitionBy[0]"),
        ([baseline(**by("DAY", "text")), AVRO], "spec.schema", "declares 'text' as string"),
        ([baseline(defaultSchemaType="JSON"), stream(), policy(**by("DAY", "at"))], COLUMN, "JSON"),
        (
            [baseline(columns=hints(a="int")), JSON, policy(columns=hints(b="x"))],
            "spec.columns[0].type",
            "'x' is not",
        ),
    ],
)
def test_what_a_baseline_brings_is_refused_by_name(bodies, field, words):
    ((found, message),) = problems(*bodies)
    assert found == field
    assert words in message


@pytest.mark.parametrize(
    ("of", "spec"),
    [
        (JSON, by("DAY", "at", columns=[{"name": "at", "type": "timestamptz", "unit": "ms"}])),
        (JSON, by("DAY", "inherited")),
        (JSON, by("HOUR", "__timestamp")),
        (JSON, by("IDENTITY", "region")),
        (JSON, by("DAY", "at", adoptExisting=True)),
        (JSON, by("DAY", "at", framework={"writeMode": "CDC"})),
        (JSON, {"primaryKey": ["meta.k"], "framework": {"writeMode": "UPSERT"}}),
        (JSON, {"columns": hints(a="map<string, list<decimal(12,2)>>", b="JSON")}),
        (JSON, {"evolution": {"rescue": False}}),
        (stream(), by("DAY", "at")),
        (AVRO, by("HOUR", "at")),
        (AVRO, by("DAY", "day")),
        (AVRO, by("DAY", "text", columns=hints(text="timestamp"))),
    ],
)
def test_a_sound_policy_passes(of, spec):
    assert problems(baseline(columns=hints(inherited="date")), of, policy(**spec)) == []


def resolved(base, own=None, **fields):
    topic = Stream("shop", "orders", policy=own and engine_policy(**own), **fields)
    return resolve(topic, engine_policy(**base), {"lake": TableCatalog("lake", "ICEBERG")}).policy


def test_a_stream_s_hint_displaces_the_baseline_s_of_the_same_field_or_one_in_or_around_it():
    base = hints(same="int", outer="json", kept="date", **{"whole.member": "int", "s.a": "int"})
    own = hints(same="long", whole="json", **{"outer.member": "long", "s.b": "long"})
    merged = resolved({"columns": base}, {"columns": own}).columns
    assert msgspec.to_builtins(list(merged)) == own + hints(kept="date", **{"s.a": "int"})


def test_the_default_schema_type_is_only_for_a_stream_that_declares_none():
    base = {"defaultSchemaType": "JSON"}
    declaring = [
        {"schema": StreamSchema(SchemaType.NONE)},
        {"owner": Owner("o", fields=("schema",))},
    ]
    assert [resolved(base, **fields).default_schema_type for fields in declaring] == [None, None]
    assert resolved(base, owner=Owner("o")).default_schema_type == "JSON"


@pytest.mark.parametrize(
    ("fields", "number"),
    [
        ({"columns": hints(a="int")}, 2),
        ({"defaultSchemaType": "JSON"}, 2),
        ({"evolution": {"rescue": True}}, 2),
        ({"primaryKey": ["meta.k"]}, 2),
        ({"primaryKey": ["k"], "evolution": {"rescue": False}}, 1),
    ],
)
def test_a_field_that_the_release_would_ignore_raises_the_format(fields, number):
    given = engine_policy(**fields)
    entries = Stream("shop", "orders", policy=given), Namespace("shop", materialization=given)
    assert [needed_for({("kind", "key"): entry}) for entry in entries] == [number] * 2


def test_any_sink_that_can_add_a_nullable_column_rescues():
    wanted, able = engine_policy(evolution={"rescue": True}), frozenset({"addNullableColumn"})
    assert refused_in_policy("OWN", wanted, able=Capabilities(evolution=able)) == []
    (refusal,) = refused_in_policy("OWN", wanted, able=Capabilities())
    assert refusal.field == "evolution.rescue"


@pytest.mark.parametrize("name", ["at", "a.b", "no", "1", "a, b: {c}", "Zoë"])
def test_a_spelled_hint_is_yaml_for_that_hint(name):
    hint = ColumnHint(name, "map<string,decimal(12,2)>")
    assert yaml.safe_load(column_rules.spelled(hint)) == {"name": name, "type": hint.type}


def test_every_reserved_column_is_known_as_metadata():
    assert set(column_rules.METADATA) == set(RESERVED)


def test_an_additional_table_is_checked_against_the_declared_schema():
    table = {"additional": True, "tableIdentifier": {"namespace": "data", "name": "daily"}}
    bodies = catalog(), baseline(), AVRO, policy("daily", of="orders", **by("DAY", "text", **table))
    [(key, condition)] = dry_run(map(parse, bodies)).problems.items()
    assert (key.name, condition.problems[0].field) == ("daily", COLUMN)
