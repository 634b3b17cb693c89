"""Calls the parts of Unity Catalog's REST API that an external table needs."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import deltalake
import pyarrow as pa
import requests

from lakestream.tables.sink import TIMEOUT, CommitConflict, SinkUnavailable

_ROOT = "/api/2.1/unity-catalog"
_SQL_TYPES = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint"}
_VENDED = {
    "aws_temp_credentials": {
        "access_key_id": "aws_access_key_id",
        "secret_access_key": "aws_secret_access_key",
        "session_token": "aws_session_token",
    },
    "azure_user_delegation_sas": {"sas_token": "azure_storage_sas_token"},
    "gcp_oauth_token": {"oauth_token": "google_bearer_token"},
}
Json = dict[str, Any]


class UnityApi:
    """A client for one Unity Catalog server, which raises a sink's errors."""

    def __init__(self, uri: str, token: str | None) -> None:
        self._url = uri.rstrip("/").removesuffix(_ROOT) + _ROOT
        self._session = requests.Session()
        if token:
            self._session.headers["Authorization"] = f"Bearer {token.strip()}"
        self._vended: dict[str, tuple[float, dict[str, str]]] = {}

    def get(self, kind: str, name: str) -> Json | None:
        return self._call("GET", f"{kind}/{quote(name, safe='')}", missing_ok=True)

    def post(self, kind: str, body: Json) -> Json:
        return self._call("POST", kind, body) or {}

    def delete_table(self, name: str) -> None:
        self._call("DELETE", f"tables/{quote(name, safe='')}", missing_ok=True)

    def grants(self, name: str) -> list[Json]:
        listed = (self.get("permissions/table", name) or {}).get("privilege_assignments") or ()
        return [{"principal": g["principal"], "add": g["privileges"], "remove": []} for g in listed]

    def grant(self, name: str, changes: list[Json]) -> None:
        self._call("PATCH", f"permissions/table/{quote(name, safe='')}", {"changes": changes})

    def credentials(self, kind: str, request: Json) -> Mapping[str, str]:
        """Return vended storage options, renewed at half their life to leave time for a write."""
        key, now = json.dumps(request), time.time()
        renew_at, options = self._vended.get(key, (0.0, {}))
        if now >= renew_at:
            reply = self.post(f"temporary-{kind}-credentials", request)
            options = {
                option: value
                for cloud, names in _VENDED.items()
                for name, option in names.items()
                if (value := (reply.get(cloud) or {}).get(name))
            }
            expires = (reply.get("expiration_time") or 0) / 1000 or now + 600
            live = {k: held for k, held in list(self._vended.items()) if held[0] > now}
            self._vended = {**live, key: ((now + expires) / 2, options)}
        return options

    def close(self) -> None:
        self._session.close()

    def _call(
        self, method: str, path: str, body: Json | None = None, *, missing_ok: bool = False
    ) -> Json | None:
        try:
            reply = self._session.request(method, f"{self._url}/{path}", json=body, timeout=TIMEOUT)
        except requests.exceptions.InvalidHeader:
            raise SinkUnavailable("the token holds characters that a header cannot") from None
        except requests.RequestException as error:
            raise SinkUnavailable(f"Unity Catalog did not answer: {error}") from None
        if reply.ok and method == "DELETE":
            return None
        try:
            answer = reply.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise SinkUnavailable(
                f"{self._url} answered {reply.status_code}, and not as Unity Catalog does"
            )
        if reply.ok:
            return answer
        code = str(answer.get("error_code", ""))
        # A proxy's 404 has no code, and must not pass for a dropped table.
        if missing_ok and reply.status_code == 404 and code:
            return None
        if code.endswith("ALREADY_EXISTS"):
            raise CommitConflict(str(answer.get("message")))
        raise SinkUnavailable(
            f"Unity Catalog answered {reply.status_code} {code} to {method} /{path}: "
            f"{answer.get('message', '')}"
        )


def columns_of(schema: pa.Schema, partitions: Sequence[str]) -> list[Json]:
    columns = []
    fields = json.loads(deltalake.Schema.from_arrow(schema).to_json())["fields"]
    for position, field in enumerate(fields):
        kind = field["type"]
        name = kind["type"] if isinstance(kind, dict) else kind.partition("(")[0]
        column = {
            "name": field["name"],
            "type_text": _sql_type(kind),
            "type_json": json.dumps(field),
            "type_name": "INT" if name == "integer" else name.upper(),
            "position": position,
            "nullable": field["nullable"],
        }
        if comment := field["metadata"].get("comment"):
            column["comment"] = comment
        if name == "decimal":
            decimal = schema.field(position).type
            column |= {"type_precision": decimal.precision, "type_scale": decimal.scale}
        if field["name"] in partitions:
            column["partition_index"] = partitions.index(field["name"])
        columns.append(column)
    return columns


def same_columns(listed: Sequence[Json], wanted: Sequence[Json]) -> bool:
    """Compare columns loosely: servers spell types differently, and leave out defaults."""

    def normalized(columns: Sequence[Json]) -> list[object]:
        return [
            (
                column["name"],
                re.sub(r"[ `]", "", column.get("type_text", "")).lower(),
                column.get("nullable") is not False,
                column.get("partition_index"),
            )
            for column in sorted(columns, key=lambda column: column.get("position") or 0)
        ]

    return normalized(listed) == normalized(wanted)


def _sql_type(kind: Any) -> str:
    if isinstance(kind, str):
        return _SQL_TYPES.get(kind, kind)
    if kind["type"] == "array":
        return f"array<{_sql_type(kind['elementType'])}>"
    if kind["type"] == "map":
        return f"map<{_sql_type(kind['keyType'])},{_sql_type(kind['valueType'])}>"
    members = (f"{_sql_name(f['name'])}:{_sql_type(f['type'])}" for f in kind["fields"])
    return f"struct<{','.join(members)}>"


def _sql_name(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else f"`{name.replace('`', '``')}`"
