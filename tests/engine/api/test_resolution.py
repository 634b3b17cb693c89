import functools
from pathlib import Path

import msgspec
import pytest
import yaml

from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import MaterializationPolicy, TableCatalog, TableIdentifier
from lakestream.api.streams import ClusterSettings, Namespace, Stream

CASES = yaml.safe_load(Path(__file__).with_name("resolution-cases.yaml").read_text())["cases"]
ERRORS = {
    "unknownVariable": "unknown variable",
    "missingProperty": "missing stream property",
    "blankTableName": "blank table name",
}


def resolved(case):
    default, baseline, own = (
        msgspec.convert(case.get(level), MaterializationPolicy | None)
        for level in ("clusterDefault", "namespacePolicy", "streamPolicy")
    )
    stream = Stream(**case["stream"], policy=own)
    catalog = Catalog(
        cluster={"settings": ClusterSettings(materialization=default)},
        namespaces={stream.namespace: Namespace(stream.namespace, materialization=baseline)},
        table_catalogs={each["name"]: TableCatalog(**each) for each in case["catalogs"]},
    )
    return catalog.resolve(stream)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_resolution(case):
    expected = case["expected"]
    if "error" in expected:
        with pytest.raises(InvalidArgument, match=ERRORS[expected["error"]]):
            resolved(case)
        return
    resolution = resolved(case)
    if expected.get("notMaterialized"):
        assert resolution is None
        return
    policy = msgspec.json.decode(msgspec.json.encode(resolution.policy))

    def at(path):
        return functools.reduce(lambda value, key: (value or {}).get(key), path.split("."), policy)

    assert (resolution.catalog.name, at("tableIdentifier")) == (
        expected["catalog"],
        expected["table"],
    )
    wanted = expected.get("effective", {}) | dict.fromkeys(expected.get("absent", ()))
    assert {path: at(path) for path in wanted} == wanted


@pytest.mark.parametrize(
    ("identifier", "table"),
    [(None, ("my_shop", "road_tolls_v2")), ({"namespace": "M-1", "name": "T.1"}, ("M-1", "T.1"))],
)
def test_only_a_derived_name_is_made_portable(identifier, table):
    case = {
        "stream": {"namespace": "my-shop", "name": "Road.Tolls-v2"},
        "streamPolicy": {"catalogRef": "lake", "tableIdentifier": identifier},
        "catalogs": [{"name": "lake", "type": "ICEBERG"}],
    }
    assert resolved(case).table == TableIdentifier(*table)
