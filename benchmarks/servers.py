"""A server for each route that a client can take."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trustme

import deviced

TOKEN = "benchmark"
SAME_HOST, TCP, TLS = "same host", "TCP", "TLS"


@contextlib.contextmanager
def server_for(route: str) -> Iterator[dict[str, Any]]:
    """Yields the arguments for `connect`."""
    flags: dict[str, Any] = {"admin_token": TOKEN}
    arguments: dict[str, Any] = {"token": TOKEN}
    with tempfile.TemporaryDirectory() as home:
        if route in (TCP, TLS):
            flags["listen"] = "127.0.0.1:0"
        if route == TLS:
            authority, pem = trustme.CA(), Path(home, "server.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            flags |= {"tls_cert": pem, "tls_key": pem}
            arguments["ca"] = authority.cert_pem.bytes()
        with deviced.local_server(**flags) as address:
            yield arguments | {"address": address}
