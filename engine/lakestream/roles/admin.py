"""Builds the admin services on an engine, for the broker and for the commands that embed one."""

from lakestream.admin.service import Admin
from lakestream.admin.status import StatusReader
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.engine import Engine


def status_reader_of(engine: Engine) -> StatusReader:
    return StatusReader(
        engine.cluster_id, engine.metadata, engine.catalog, engine.reader, engine.processes
    )


def admin_of(engine: Engine, registry: SchemaRegistry) -> Admin:
    return Admin(status_reader_of(engine), registry)
