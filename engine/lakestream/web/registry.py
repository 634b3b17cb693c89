"""The routes of Confluent's schema registry API, over the built-in registry."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from lakestream.api.errors import OlderProcesses, StoreUnavailable
from lakestream.api.units import MIB
from lakestream.api.users import Operation
from lakestream.registry import values
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.config import UNSET, Config, InvalidConfig, read_changes
from lakestream.registry.contracts import InvalidRules
from lakestream.registry.values import Subject, SubjectVersion, Version
from lakestream.runtime.logging import warn_rate_limited
from lakestream.schemas import definitions
from lakestream.schemas.errors import (
    IncompatibleSchema,
    InvalidSchema,
    RegistryUnavailable,
)
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.web.registry_request import LATEST, READ, RegistryRequest, no_subject
from lakestream.web.responses import HttpError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_Route = Callable[["_Request"], Awaitable[Any]]
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
MAX_LISTING_BYTES = 4 * MIB
_ENTRY_BYTES = 64  # What an entry of a listing counts as, besides its subject's name.


def application(registry: BuiltinRegistry, catalog: CatalogCache) -> web.Application:
    subject, schema = "/subjects/{subject:[^/]+}", "/schemas/ids/{id}"
    version, config = subject + "/versions/{version}", "/config/{subject:[^/]+}"
    routes: list[tuple[str, str, _Route]] = [
        ("GET", "/", _constant({})),
        ("GET", "/contexts", _constant(["."])),
        ("GET", "/mode", _constant({"mode": "READWRITE"})),
        ("GET", "/mode/{subject:[^/]+}", _constant({"mode": "READWRITE"})),
        ("GET", "/schemas", _Request.schemas),
        ("GET", "/schemas/guids/{guid}", _Request.schema),
        ("GET", "/schemas/guids/{guid}/ids", _Request.schema_ids),
        ("GET", "/schemas/types", _constant(sorted(definitions.FORMATS.values()))),
        ("GET", schema, _Request.schema),
        ("GET", schema + "/schema", _Request.schema_text),
        ("GET", schema + "/subjects", _Request.schema_subjects),
        ("GET", schema + "/versions", _Request.schema_versions),
        ("GET", "/subjects", _Request.subjects),
        ("POST", subject, _Request.look_up),
        ("DELETE", subject, _Request.delete_subject),
        ("GET", subject + "/metadata", _Request.latest_with_metadata),
        ("GET", subject + "/versions", _Request.versions),
        ("POST", subject + "/versions", _Request.register),
        ("GET", version, _Request.version),
        ("DELETE", version, _Request.delete_version),
        ("GET", version + "/schema", _Request.version_text),
        ("GET", version + "/referencedby", _Request.referenced_by),
        ("POST", f"/compatibility{subject}/versions", _Request.check),
        ("POST", f"/compatibility{version}", _Request.check),
        ("GET", "/config", _Request.config),
        ("PUT", "/config", _Request.set_config),
        ("DELETE", "/config", _Request.unset_config),
        ("GET", config, _Request.config),
        ("PUT", config, _Request.set_config),
        ("DELETE", config, _Request.unset_config),
        ("*", "/{rest:.*}", _Request.unknown),
    ]

    async def handle(act: _Route, request: web.Request) -> web.Response:
        return await _respond(lambda: act(_Request(registry, catalog.current, request)))

    app = web.Application()
    app.add_routes(web.route(method, path, partial(handle, act)) for method, path, act in routes)
    return app


def error_body(error: HttpError) -> object:
    """Words an error as Confluent's registry does."""
    return {"error_code": error.code, "message": str(error)}


def _constant(result: Any) -> _Route:
    return lambda _: asyncio.sleep(0, result)


async def _respond(act: Callable[[], Awaitable[Any]]) -> web.Response:
    """Runs a route and encodes its result or error. It starts over if another writer came first."""
    while True:
        try:
            result = await act()
            body = result if isinstance(result, bytes) else msgspec.json.encode(result)
            return web.Response(body=body, content_type=_CONTENT_TYPE)
        except values.Stale:
            continue
        except HttpError as refused:
            error = HttpError(refused.code, str(refused))  # Keeping its frames would form a cycle.
        except InvalidConfig as cause:
            error = HttpError(42203, str(cause))
        except InvalidRules as cause:
            error = HttpError(42210, f"Invalid rule set: {cause}")
        except InvalidSchema as cause:
            error = HttpError(42201, f"Invalid schema: {cause}")
        except IncompatibleSchema as cause:
            error = HttpError(409, str(cause))
        except values.StillReferenced:
            error = HttpError(42206, "Another schema refers to it; delete that one first")
        except OlderProcesses as cause:
            error = HttpError(50301, f"Try again after the upgrade: {cause}")
        except (StoreUnavailable, RegistryUnavailable) as cause:
            warn_rate_limited(logger, "registry", "A schema registry request failed: %s", cause)
            error = HttpError(50301, "The broker cannot use its stores; its log has the cause")
        return web.json_response(error_body(error), status=error.status, content_type=_CONTENT_TYPE)


class _Request(RegistryRequest):
    """One request, with a public method for each route."""

    async def schema(self) -> dict[str, Any]:
        return await self._schema_json(await self._schema_id())

    async def schemas(self) -> list[dict[str, Any]]:
        prefix, rule_type = self._prefix(), self._request.query.get("ruleType")
        rows = self._readable(self._registry.subject_versions())
        rows = (row async for row in rows if row.subject.startswith(prefix))
        rows = (row async for row in rows if self._flag("deleted") or not row.deleted)
        if self._flag("latestOnly"):
            rows = _latest_of(rows)
        if rule_type:
            rows = (row async for row in rows if await self._has_rule(row.schema_id, rule_type))
        listed, size = [], 0
        for row in await self._listing(rows):
            names = {"subject": row.subject, "version": row.version, "id": row.schema_id}
            listed.append(names | await self._schema_json(row.schema_id))
            size += len(msgspec.json.encode(listed[-1]))
            if size > MAX_LISTING_BYTES and len(listed) > 1:
                raise _too_long()
        return listed

    async def schema_ids(self) -> list[dict[str, Any]]:
        return [{"context": ".", "id": await self._schema_id()}]

    async def schema_text(self) -> bytes:
        return str((await self.schema())["schema"]).encode()

    async def schema_subjects(self) -> list[str]:
        return await self._listing(row.subject async for row in self._versions_of_schema())

    async def schema_versions(self) -> list[dict[str, Any]]:
        rows = self._versions_of_schema()
        found = await self._listing((row.subject, row.version) async for row in rows)
        return [{"subject": subject, "version": version} for subject, version in found]

    async def subjects(self) -> list[str]:
        prefix = self._prefix()
        subjects = _subjects_of(self._readable(self._registry.subject_versions()))
        listed = (name async for name, deleted in subjects if self._listed(deleted))
        return await self._listing(name async for name in listed if name.startswith(prefix))

    async def versions(self) -> list[int]:
        subject = await self._subject(READ)
        numbers = [version.number for version in subject.versions if self._listed(version.deleted)]
        if not numbers:
            raise no_subject(subject.name)
        return numbers[self._offset :][: self._limit]

    async def version(self) -> dict[str, Any]:
        try:
            subject = await self._subject(READ)
        except HttpError:
            if not await self._is_imported():
                raise
            subject = await self._stored(self._name())
        return await self._version_json(subject, self._version(subject, self._flag("deleted")))

    async def version_text(self) -> bytes:
        return str((await self.version())["schema"]).encode()

    async def latest_with_metadata(self) -> dict[str, Any]:
        subject, query = await self._subject(READ), self._request.query
        wanted = dict(zip(query.getall("key", ()), query.getall("value", ()), strict=False))
        for version in reversed(subject.visible(self._flag("deleted"))):
            contract = await self._registry.schemas.contract(version.schema_id)
            if contract.metadata and wanted.items() <= contract.properties.items():
                return await self._version_json(subject, version)
        raise HttpError(40403, "Schema not found")

    async def referenced_by(self) -> list[int]:
        subject = await self._subject(READ)
        number = self._version(subject, deleted=True).number
        rows = self._registry.subject_versions(referring_to=(subject.name, [number]))
        ids = sorted({row.schema_id async for row in self._readable(rows) if not row.deleted})
        return ids[self._offset :][: self._limit]

    async def look_up(self) -> dict[str, Any]:
        subject = await self._subject(READ)
        if not subject.visible(deleted := self._flag("deleted")):
            raise no_subject(subject.name)
        body = await self._schema_body()
        candidate = await self._candidate(subject, body.source())
        found = await self._registry.look_up(subject, candidate, body.contract(), deleted)
        if found is None:
            raise HttpError(40403, "Schema not found")
        return await self._version_json(subject, found)

    async def register(self) -> dict[str, Any]:
        subject = await self._subject(Operation.WRITE)
        body, live = await self._schema_body(), subject.visible()
        if live and not (body.schema or "").strip():  # It gives the latest schema a new contract.
            latest = (await self._registry.schemas.get(live[-1].schema_id)).source
            candidate = await self._registry.candidate(latest)
        else:
            candidate = await self._candidate(subject, body.source())
        contract, number = body.contract(), body.version or 0
        version = await self._registry.register(subject, candidate, contract, number)
        return await self._version_json(subject, version)

    async def check(self) -> dict[str, Any]:
        subject, against = await self._subject(READ), None
        asked = self._request.match_info.get("version")
        if asked is not None and (subject.visible() or asked not in LATEST):
            against = self._version(subject, deleted=False)
        body = await self._schema_body()
        candidate = await self._candidate(subject, body.source())
        problems = await self._registry.conflicts(subject, candidate, body.contract(), against)
        verbose = {"messages": problems} if self._flag("verbose") else {}
        return {"is_compatible": not problems, **verbose}

    async def delete_subject(self) -> list[int]:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        if not subject.versions:
            raise no_subject(subject.name)
        if permanent and subject.visible():
            raise HttpError(40405, "Delete the subject without permanent=true first")
        numbers = [version.number for version in subject.visible(permanent)]
        if not numbers:
            raise HttpError(40404, "The subject is deleted; set permanent=true to erase it")
        await self._registry.delete(subject, numbers, permanent)
        return numbers

    async def delete_version(self) -> int:
        subject, permanent = await self._subject(Operation.DELETE), self._flag("permanent")
        latest = self._request.match_info["version"] in LATEST
        version = self._version(subject, deleted=permanent or not latest)
        if permanent and not version.deleted:
            raise HttpError(40407, "Delete the version without permanent=true first")
        if version.deleted and not permanent:
            raise HttpError(40406, "The version is deleted; set permanent=true to erase it")
        await self._registry.delete(subject, [version.number], permanent)
        return version.number

    async def config(self) -> Config:
        if "subject" not in self._request.match_info:
            return await self._registry.default_config(self._scope())
        subject = await self._subject(READ)
        if subject.config == UNSET and not self._flag("defaultToGlobal"):
            raise HttpError(40408, f"Subject '{subject.name}' has no config of its own")
        return await self._registry.config(subject)

    async def set_config(self) -> dict[str, Any]:
        changes = read_changes(await self._body(dict[str, Any], 42203))
        await self._change_config(changes)
        return {"compatibility" if k == "compatibilityLevel" else k: v for k, v in changes.items()}

    async def unset_config(self) -> Config:
        before = await self.config()
        await self._change_config(None)
        return before

    async def unknown(self) -> None:
        raise HttpError(404, f"This registry has no {self._request.method} for that path")

    async def _change_config(self, changes: dict[str, Any] | None) -> None:
        if "subject" in self._request.match_info:
            await self._registry.change_config(await self._subject(Operation.ALTER), changes)
        elif self._access.may_alter_defaults():
            await self._registry.change_default_config(self._scope(), changes)
        else:
            raise HttpError(40301, "Setting the namespace's default needs Alter on the topic *")

    async def _versions_of_schema(self) -> AsyncIterator[SubjectVersion]:
        async for row in self._readable(self._registry.subject_versions([await self._schema_id()])):
            if self._flag("deleted") or not row.deleted:
                yield row

    async def _listing(self, entries: AsyncIterator[_T]) -> list[_T]:
        """Returns the part that `offset` and `limit` ask for. Equal neighbours count once."""
        kept: list[_T] = []
        skipped, size, last = 0, 0, None
        async for entry in entries:
            if entry == last:
                continue
            last = entry
            if skipped < self._offset:
                skipped += 1
                continue
            kept.append(entry)
            size += _ENTRY_BYTES + len(str(entry))
            if size > MAX_LISTING_BYTES:
                raise _too_long()
            if len(kept) == self._limit:
                break
        return kept

    async def _has_rule(self, schema_id: int, type: str) -> bool:
        rules = (await self._registry.schemas.contract(schema_id)).rule_set
        return rules is not None and rules.has_type(type)

    async def _version_json(self, subject: Subject, version: Version) -> dict[str, Any]:
        names = {"subject": subject.name, "version": version.number, "id": version.schema_id}
        return names | await self._schema_json(version.schema_id)

    async def _schema_json(self, schema_id: int) -> dict[str, Any]:
        source, contract, guid = await self._registry.schemas.get(schema_id)
        shown: dict[str, Any] = {"guid": guid, "schemaType": source.format, "schema": source.text}
        if source.format == "PROTOBUF" and self._request.query.get("format") == "serialized":
            shown["schema"] = await self._registry.schemas.serialized(schema_id)
        if source.references:
            shown["references"] = source.references
        return shown | dict(msgspec.to_builtins(contract))

    def _listed(self, deleted: bool) -> bool:
        if self._flag("deletedOnly") or self._flag("deleted_only"):  # The Python client's spelling.
            return deleted
        return not deleted or self._flag("deleted")


async def _subjects_of(rows: AsyncIterator[SubjectVersion]) -> AsyncIterator[tuple[str, bool]]:
    """Yields each subject's name, and whether all its versions are deleted."""
    name, deleted = "", True
    async for row in rows:
        if name and name != row.subject:
            yield name, deleted
            deleted = True
        name, deleted = row.subject, deleted and row.deleted
    if name:
        yield name, deleted


async def _latest_of(rows: AsyncIterator[SubjectVersion]) -> AsyncIterator[SubjectVersion]:
    last = None
    async for row in rows:
        if last and last.subject != row.subject:
            yield last
        last = row
    if last:
        yield last


def _too_long() -> HttpError:
    return HttpError(422, "The listing is too long: page it with `offset` and `limit`")
