"""Builds the admin services on an engine, for the broker and for the commands that embed one."""

from lakestream.admin.notices import Notices
from lakestream.admin.service import Admin
from lakestream.admin.status import ClusterStatus
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.engine import Engine


def status_of(engine: Engine) -> ClusterStatus:
    metadata, notices = engine.metadata, Notices(engine.metadata)
    return ClusterStatus(
        engine.cluster_id, metadata, engine.catalog, engine.reader, engine.processes, notices
    )


def admin_of(engine: Engine, registry: SchemaRegistry) -> Admin:
    return Admin(engine.metadata, engine.catalog, status_of(engine), registry)
