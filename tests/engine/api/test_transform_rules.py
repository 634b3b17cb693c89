"""Which transforms are refused, and how those of a baseline and a stream combine."""

import subprocess
import sys

import duckdb
import msgspec
import pytest

from lakestream.api import transform_rules, transforms
from lakestream.api.expressions import database, functions
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.resolution import resolve
from lakestream.api.streams import Stream
from tests.support.transforms import transform


def policy(**fields):
    return msgspec.convert({"catalogRef": "lake", **fields}, MaterializationPolicy)


def refusals(given):
    return "; ".join(f"{field}: {reason}" for field, reason in transform_rules.problems(given))


def effective(baseline, own):
    stream = Stream("shop", "orders", policy=policy(**own))
    return resolve(stream, policy(**baseline), {"lake": TableCatalog("lake", "ICEBERG")}).policy


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("(select 1)", "a subquery"),
        ("a in (select 1)", "a subquery"),
        ("1; select 2", "a second statement"),
        ("1; set threads = 9", "a second statement"),
        ("a from t", "FROM"),
        ("1 where true", "WHERE"),
        ("1 union select 2", "UNION"),
        ("1, 2", "one expression"),
        ("a b", "alias"),
        ("*", "* or COLUMNS"),
        ("$1", "a parameter"),
        ("sum(a) over ()", "window function sum"),
        ("list_transform(a, x -> x)", "list_transform"),
        ("a.lower()", "a.lower"),
        *((f"upper({name}('x'))", name) for name in ("read_text", "getenv", "getvariable")),
        *((f"{name}()", name) for name in ("now", "random", "uuid", "current_setting", "range")),
        ("CURRENT_TIMESTAMP", "CURRENT_TIMESTAMP"),
        ("a::bit", "the type BIT"),
        ("a::int[100000]", "the type ARRAY"),
        ("a collate de", "COLLATE"),
        ("regexp_matches(a, b)", "argument 2 of regexp_matches must be a literal"),
        ("replace(a, 'x', a)", "argument 3 of replace must be a literal"),
        ("repeat('x', 1000000000)", "repeat could give more than 65536 bytes"),
        ("repeat(repeat(a, 20), 20)", "repeat could give more than 256 times"),
        ("repeat(a, n)", "repeat needs a count"),
        ("repeat(a, length(a))", "repeat cannot"),
        ("lpad(a, 2000000000, 'x')", "lpad could give"),
        ("replace(" * 3 + "a" + ", 'a', 'aaaaaaaa')" * 3, "replace could give"),
        ("regexp_replace(" * 3 + "a" + ", '', 'aaaaaaaa', 'g')" * 3, "regexp_replace could give"),
        ("[" * 9 + "a" + "]" * 9, "list_value could give"),
        ("hex(" * 9 + "a" + ")" * 9, "hex could give"),
        ("nullif(" * 20 + "a" + ", 1)" * 20, "more than 5000 parts"),
        ("case " * 40 + "a" + " when 1 then 1 when 2 then 2 end" * 40, "a CASE between"),
        ("+".join("a" * 200), "nested more than 100 deep"),
        ("'" + "x" * 5000 + "'", "longer than 4096"),
        ("regexp_matches(a, '(')", "argument 2 of regexp_matches is wrong"),
        ("a at time zone 'Nowhere'", "argument 1 of timezone is wrong"),
        ("strftime(a, '%Q')", "argument 2 of strftime is wrong"),
        ("upper(", "no SQL expression"),
        ("1e999", "too large"),
        ("1\0; select 2", "not text"),
        (" ", "empty"),
    ],
    ids=lambda text: text[:24].replace("\0", ""),
)
def test_an_expression_is_refused_by_name(expression, named):
    found = refusals(policy(**transform(expression)))
    assert found.startswith("transform.filter: ") and named in found


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (transform(a="repeat(x, 20)", b="repeat(a, 20)"), "columns[1].expression: with the col"),
        (transform(__offset="1"), "columns[0].name: __offset is a metadata column"),
        (transform(__key="id"), "a tombstone lacks"),
        (transform(drop=["__rescued"]), "drop[0]: __rescued is a metadata column"),
        (transform(drop=["a..b"]), "names joined with dots"),
        (transform(drop=["a"]) | {"primaryKey": ["A.b"]}, "primaryKey: it names 'A.b'"),
        (transform(**{"a.b": "1"}) | {"columns": [{"name": "a", "type": "json"}]}, "keeps as text"),
        (
            {"table": {"partitionBy": [{"column": "a", "transform": "EXPRESSION"}]}},
            "partitionBy[0].parameter: it is empty",
        ),
    ],
)
def test_a_transform_is_refused(fields, expected):
    assert expected in refusals(policy(**fields))


def test_every_function_is_scalar_and_deterministic():
    listed = duckdb.sql(
        "SELECT function_name, function_type, stability FROM duckdb_functions() "
        "WHERE function_type IN ('scalar', 'macro')"
    ).fetchall()
    own = [row for row in listed if row[0] in functions.FUNCTIONS]
    assert {name for name, _, _ in own} == set(functions.FUNCTIONS)
    assert {name for name, kind, _ in own if kind == "macro"} == set(functions.MACROS)
    assert {stability for _, kind, stability in own if kind == "scalar"} == {"CONSISTENT"}


def test_the_database_reads_no_file_and_changes_no_setting(tmp_path):
    (tmp_path / "file").write_text("text")
    for statement in (f"FROM read_text('{tmp_path}/file')", "SET enable_external_access = true"):
        with pytest.raises(duckdb.Error, match=r"disabled|locked"):
            database.connect().execute(statement)


def test_a_policy_without_an_expression_does_not_load_duckdb():
    program = (
        "import sys, lakestream.roles.broker, lakestream.roles.compactor\n"
        "import lakestream_operator.controller.reconciler\n"
        "from lakestream.api import capabilities, policy as p\n"
        "dropping = p.MaterializationPolicy(transform=p.RecordTransform(drop=('a',)))\n"
        "assert not capabilities.refused_in_policy('ICEBERG', dropping)\n"
        "assert 'duckdb' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_streams_transform_runs_after_its_baselines_and_masks_nothing_twice():
    baseline = transform("ok", ["card"], email="sha256(email)")
    merged = effective(baseline, transform("paid", ["note"], email="sha256(email)", n="1"))
    steps = [step.name or step.text for step in transforms.steps_of(merged)]
    assert (steps, refusals(merged)) == (["ok", "email", "card", "paid", "n", "note"], "")


def test_a_stream_cannot_read_what_its_baseline_drops():
    copy = {"column": "c", "transform": "EXPRESSION", "parameter": "card"}
    for own in (transform(c="Card"), {"table": {"partitionBy": [copy]}}):
        assert "it reads card" in refusals(effective(transform(drop=["card"]), own))
