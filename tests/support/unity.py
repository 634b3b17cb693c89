"""A stand-in for Unity Catalog. The official client's models check each request and reply."""

import contextlib
import json
import time
import uuid
from urllib.parse import unquote

from unitycatalog.client import models

from tests.support.iceberg_catalogs import json_server, serving


class _Refused(Exception):
    pass


def _parsed(model, body):
    """Refuses a field that the model does not have, too."""
    sent = json.loads(body)
    parsed = model.from_dict(sent)
    assert json.loads(parsed.to_json()) == sent
    return parsed


class Unity:
    token = "unity-token-7f3a"

    def __init__(self, storage_root):
        self.catalogs = {"main": models.CatalogInfo(name="main", storage_root=storage_root)}
        self.schemas, self.tables, self.grants = {}, {}, {}
        self.vend = None  # gives TemporaryCredentials
        self.calls = []
        self.fails = lambda method, kind: False

    @contextlib.contextmanager
    def running(self):
        with serving(json_server(self._answer)) as port:
            self.connection = {"uri": f"http://127.0.0.1:{port}", "catalog": "main"}
            yield self

    def _answer(self, method, path, headers, body):
        parts = [unquote(part) for part in path.removeprefix("/api/2.1/unity-catalog/").split("/")]
        try:
            if self.fails(method, parts[0]):
                raise _Refused(503, "UNAVAILABLE")
            if headers.get("Authorization") != f"Bearer {self.token}":
                raise _Refused(401, "UNAUTHENTICATED")
            self.calls.append((method, parts[0]))
            reply = self._route(method, parts, body)
        except _Refused as refusal:
            status, code = refusal.args
            return status, {"error_code": code, "message": code.lower()}
        return 200, json.loads(reply.to_json()) if reply else {}

    def _route(self, method, parts, body):
        match method, parts:
            case "GET", ["catalogs" | "schemas" | "tables" as kind, name]:
                return _found(getattr(self, kind), name)
            case "POST", ["schemas"]:
                new = _parsed(models.CreateSchema, body)
                _found(self.catalogs, new.catalog_name)
                name = f"{new.catalog_name}.{new.name}"
                return _added(self.schemas, name, models.SchemaInfo(**dict(new), full_name=name))
            case "POST", ["tables"]:
                new = _parsed(models.CreateTable, body)
                schema = _found(self.schemas, f"{new.catalog_name}.{new.schema_name}")
                info = models.TableInfo(**dict(new), table_id=str(uuid.uuid4()))
                return _added(self.tables, f"{schema.full_name}.{new.name}", info)
            case "DELETE", ["tables", name]:
                _found(self.tables, name)
                del self.tables[name]
                self.grants.pop(name, None)
                return None
            case "GET" | "PATCH", ["permissions", "table", name]:
                _found(self.tables, name)
                for change in _parsed(models.UpdatePermissions, body).changes if body else ():
                    self.grants.setdefault(name, {})[change.principal] = change.add
                return models.PermissionsList(
                    privilege_assignments=[
                        models.PrivilegeAssignment(principal=principal, privileges=privileges)
                        for principal, privileges in self.grants.get(name, {}).items()
                    ]
                )
            case "POST", ["temporary-table-credentials"]:
                request = _parsed(models.GenerateTemporaryTableCredential, body)
                _found({info.table_id: info for info in self.tables.values()}, request.table_id)
                return self.vend()
            case "POST", ["temporary-path-credentials"]:
                _parsed(models.GenerateTemporaryPathCredential, body)
                return self.vend()
        raise _Refused(400, "UNIMPLEMENTED")


def aws_credentials(key, secret, token=None, *, seconds):
    return models.TemporaryCredentials(
        aws_temp_credentials=models.AwsCredentials(
            access_key_id=key, secret_access_key=secret, session_token=token
        ),
        expiration_time=int((time.time() + seconds) * 1000),
    )


def _found(entries, name):
    if name not in entries:
        raise _Refused(404, "NOT_FOUND")
    return entries[name]


def _added(entries, name, entry):
    if entries.setdefault(name, entry) is not entry:
        raise _Refused(409, "ALREADY_EXISTS")
    return entry
