"""Just enough of an S3 client to examine the store."""

import hashlib
import hmac
import time

import httpx

from . import STORE_KEY_ID, STORE_SECRET
from .client import fetch


def request(method, url, body=b"", headers=None):
    """A request with AWS's Signature Version 4. The URL has no query and needs no escaping."""
    url = httpx.URL(url)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{now[:8]}/us-east-1/s3/aws4_request"
    signed = {"host": url.netloc.decode(), "x-amz-content-sha256": _hash(body), "x-amz-date": now}
    names = ";".join(signed)
    lines = [f"{name}:{value}" for name, value in signed.items()]
    canonical = "\n".join([method, url.path, "", *lines, "", names, _hash(body)])

    key = f"AWS4{STORE_SECRET}".encode()
    for part in [
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{_hash(canonical.encode())}",
    ]:
        key = hmac.digest(key, part.encode(), "sha256")
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={STORE_KEY_ID}/{scope},"
        f"SignedHeaders={names},Signature={key.hex()}"
    )
    return fetch(method, url, content=body, headers=signed | (headers or {}))


def _hash(data):
    return hashlib.sha256(data).hexdigest()
