"""Checks the AWS_* variables, since the S3 client panics on one unfit for a URL or header."""

import os
import re

from lakestream.api.errors import InvalidArgument

_ENDPOINT = (
    r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w.~/-]*)?",
    "a URL such as http://minio:9000",
)
_REGION = r"[\w.-]+", "a region such as eu-west-1"
_KEY = r"[ -~]+", "one line of ASCII text"
_FORMS = {
    "AWS_ENDPOINT_URL": _ENDPOINT,
    "AWS_ENDPOINT_URL_S3": _ENDPOINT,
    "AWS_REGION": _REGION,
    "AWS_DEFAULT_REGION": _REGION,
    "AWS_ACCESS_KEY_ID": _KEY,
    "AWS_SECRET_ACCESS_KEY": (r".+", "one line of text"),
    "AWS_SESSION_TOKEN": _KEY,
}


def s3_endpoint() -> str:
    """The configured S3 endpoint, or an empty string for Amazon's own."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""


def clean_variables() -> None:
    """Checks the variables, and strips them in place so that the sinks' clients benefit too."""
    for name, (pattern, form) in _FORMS.items():
        if name in os.environ:
            # A Secret that was made from a file ends in a newline.
            value = os.environ[name] = os.environ[name].strip()
            if value and not re.fullmatch(pattern, value, re.ASCII):
                raise InvalidArgument(f"{name} must be {form}")
