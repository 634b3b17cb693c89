"""Reads and changes groups' configs for a caller.

They are kept by namespace, so what a tenant sets for a free name never applies to another's group.
"""

from collections.abc import Mapping

import sqlalchemy as sa

from lakestream.auth.acl import BoundAccess
from lakestream.groups import classic
from lakestream.groups.classic import GroupError, GroupErrorCode
from lakestream.groups.configs import GroupConfig
from lakestream.groups.sql.groups import configs, groups, load_config
from lakestream.metadata.dialect import insert


def read(connection: sa.Connection, access: BoundAccess, name: str) -> GroupConfig:
    return load_config(connection, _namespace(connection, access, name), name)


def amend(
    connection: sa.Connection,
    access: BoundAccess,
    name: str,
    changes: Mapping[str, str | None],
    validate_only: bool,
) -> None:
    namespace = _namespace(connection, access, name)
    key = {"namespace": namespace, "name": name}
    # Makes the row or locks it, so that two changes are checked one after the other.
    statement = insert(connection, configs).values(key)
    connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_=key))
    before = load_config(connection, namespace, name)
    after = before.amended(changes)
    count = sa.select(sa.func.count()).where(configs.c.namespace == namespace)
    most = classic.MAX_GROUPS_OF_NAMESPACE
    if any(after) and not any(before) and connection.execute(count).scalar_one() > most:
        why = f"at most {most} groups of a namespace have configs"
        raise GroupError(GroupErrorCode.POLICY_VIOLATION, why)
    kept = before if validate_only else after
    write = configs.update().values(kept._asdict()) if any(kept) else configs.delete()
    connection.execute(write.filter_by(**key))


def names(connection: sa.Connection, namespace: str) -> list[str]:
    query = sa.select(configs.c.name).where(configs.c.namespace == namespace)
    return list(connection.scalars(query.order_by(configs.c.name)))


def _namespace(connection: sa.Connection, access: BoundAccess, name: str) -> str:
    owner = connection.scalar(sa.select(groups.c.namespace).where(groups.c.name == name))
    classic.authorize(access, name, owner)
    return owner or access.namespace
