"""docs/guides/transforms.md, run through `lakestream validate`."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from lakestream.api.expressions.functions import FUNCTIONS
from lakestream.cli.failure import Failure
from lakestream_operator.cli.main import app
from lakestream_operator.manifests.validate import validate as validate_files
from tests.support.manifests import ROOT, catalog, policy, stream
from tests.support.manual import blocks
from tests.support.transforms import transform

PAGE = ROOT / "docs/guides/transforms.md"
EXAMPLES = blocks(PAGE, "yaml", "Kafka Connect's transforms")
NAMES = re.findall(r"^### (\w+)", PAGE.read_text(), re.M)
FIELDS = [
    {"name": "id", "type": "long"},
    {"name": "placed", "type": {"type": "long", "logicalType": "timestamp-millis"}},
]
AVRO = {"type": "AVRO", "definition": json.dumps({"type": "record", "name": "O", "fields": FIELDS})}


@pytest.fixture
def validate(tmp_path):
    def run(spec, sample=None, schema=None, output="json"):
        resources = (
            catalog(),
            stream(schema=schema or {"type": "JSON"}),
            policy(catalogRef="lake", **spec),
        )
        (manifest := tmp_path / "shop.yaml").write_text(yaml.safe_dump_all(resources))
        arguments = ["validate", "-f", str(manifest), "-o", output]
        if sample is not None:
            (file := tmp_path / "sample").write_bytes(sample)
            arguments += "--sample", str(file)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.output) if output == "json" else result.output

    return run


@pytest.mark.parametrize("example", EXAMPLES, ids=NAMES)
def test_each_of_connects_transforms_gives_its_rows(validate, example):
    spec, records, expected = yaml.safe_load_all(
        example.replace("namespace: shop", "namespace: data")
    )
    found = validate(spec, "\n".join(map(json.dumps, records)).encode())
    rows = [effect["row"] for effect in found["sample"] if not effect["filtered"]]
    assert [{n: v for n, v in row.items() if n[:2] != "__"} for row in rows] == expected


def test_the_guide_has_ten_and_lists_every_function():
    table = PAGE.read_text().split("| For | Functions |")[1].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(filter(str.isidentifier, FUNCTIONS))
    assert len(EXAMPLES) == 10


def test_the_first_policy_is_valid(validate):
    spec = yaml.safe_load(blocks(PAGE, "yaml")[0])["spec"]
    assert validate({name: spec[name] for name in ("transform", "table")})["valid"]


@pytest.mark.parametrize(
    ("spec", "field", "message"),
    [
        (transform("random() > 0.5"), "filter", "the function random is not allowed"),
        (transform("idd > 0"), "filter", "the schema has no field 'idd'"),
        (transform("id"), "filter", "not a boolean"),
        (transform(a="1", b="upper(id)"), "columns[1].expression", "upper(BIGINT)"),
        (transform(a="placed - placed"), "columns[0].expression", "interval"),
        (transform(drop=["crad"]), "drop[0]", "the schema has no field 'crad'"),
    ],
)
def test_validate_checks_names_and_types(validate, spec, field, message):
    (problem,) = validate(spec, schema=AVRO)["problems"]
    assert problem["field"] == f"spec.transform.{field}" and message in problem["message"]


@pytest.mark.parametrize(
    "sample",
    [
        b'{"id": 1, "placed": 0}\r\n\r\n{"id": 0, "placed": 0}\n',
        b'\xef\xbb\xbf[{"id": 1,\n "placed": 0},\n {"id": 0, "placed": 0}]',
        '{\n"id": 1, "placed": 0}{"id": 0, "placed": 0}'.encode("utf-16"),
    ],
)
def test_a_sample_has_the_declared_types_however_it_is_written(validate, sample):
    printed = validate(transform("id > 0", y="year(placed)"), sample, AVRO, "text").splitlines()
    assert '"y": 1970' in printed[1] and printed[2] == "2: filtered"


def test_a_sample_shows_bad_records_and_deletions(validate):
    keyed = {"primaryKey": ["id"], "framework": {"writeMode": "UPSERT"}}
    sample = b'{"id": 1, "n": "1"}\n{"id": 2, "n": "x"}\noops\n{"__key": 1, "__value": null}'
    printed = validate(keyed | transform(n="n::int"), sample, output="text").splitlines()
    assert printed[2] == "2: bad record: transform.columns[0] (n): a value cannot be converted"
    assert printed[3].startswith("3: bad record: not JSON") and printed[4] == '4: deletes {"id": 1}'


@pytest.mark.parametrize("form", [b"[%b,\n %b ]", b"%b\n%b"])
def test_a_sample_may_have_nan_as_records_may(validate, form):
    sample = form % (b'{"n": NaN, "__key": "a"}', b'{"__key" : "b", "n": 1.5, "m": {}}')
    found = validate(transform(k="decode(__key)", odd="isnan(n)"), sample)["sample"]
    assert [(each["row"]["k"], each["row"]["odd"]) for each in found] == [("a", True), ("b", False)]


def test_a_broken_array_is_not_read_line_by_line(tmp_path):
    (manifest := tmp_path / "shop.yaml").write_text(
        yaml.safe_dump_all([catalog(), stream(), policy(catalogRef="lake")])
    )
    (file := tmp_path / "sample").write_text('[\n{"id": 1},\n]')
    with pytest.raises(Failure, match=r"no JSON array: .* line [23]"):
        validate_files([manifest], "default", as_json=False, sample=file)
