"""The error that every HTTP API raises, and JSON responses."""

import msgspec
from aiohttp import web


class HttpError(Exception):
    """Refuses a request. Each API has an `error_body` that words it as its clients expect.

    `code` is the HTTP status, followed by two more digits where Confluent's API has them. `kind`
    names Iceberg's exception, where that is not the name of the status.
    """

    def __init__(self, code: int, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.code, self.status, self.kind = code, int(str(code)[:3]), kind


def error_body(error: HttpError) -> object:
    """Words an error for the admin API, and for paths that belong to no API."""
    return {"message": str(error)}


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")
