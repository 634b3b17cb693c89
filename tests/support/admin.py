"""An engine's admin API on loopback."""

from tests.support.http_port import serving_http

TOKEN = "the-admin-token"


def serving(engine, port=0):
    """Yields the URL of the HTTP port."""
    return serving_http(engine, http_port=port, admin_token=TOKEN)
