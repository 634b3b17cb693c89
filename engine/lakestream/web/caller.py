"""Who sent an HTTP request."""

from aiohttp import web

from lakestream.api.access import Access

ACCESS = web.RequestKey("access", Access)


def access_of(request: web.Request) -> Access:
    """What the caller may do. The listener has turned away those who may do nothing."""
    return request[ACCESS]
