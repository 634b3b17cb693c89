"""The custom resources as frozen models. crds/ and the field reference are generated from them."""

from lakestream_operator.resources.base import API_VERSION, GROUP, VERSION, Key, Resource
from lakestream_operator.resources.catalog import TableCatalog
from lakestream_operator.resources.cluster import LakestreamCluster
from lakestream_operator.resources.mirror import StreamMirror
from lakestream_operator.resources.parsing import KINDS, Invalid, Parsed, Problem, parse
from lakestream_operator.resources.policy import MaterializationPolicy
from lakestream_operator.resources.stream import Stream
from lakestream_operator.resources.user import StreamUser

__all__ = [
    "API_VERSION",
    "GROUP",
    "KINDS",
    "VERSION",
    "Invalid",
    "Key",
    "LakestreamCluster",
    "MaterializationPolicy",
    "Parsed",
    "Problem",
    "Resource",
    "Stream",
    "StreamMirror",
    "StreamUser",
    "TableCatalog",
    "parse",
]
