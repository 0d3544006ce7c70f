"""Trusts a server's own certificate by its fingerprint, whatever name the server is reached by."""

import hashlib
import socket
import ssl

from deviced.common.address import TcpAddress
from deviced.common.errors import Unauthenticated

SERVER_NAME = "deviced"  # Each certificate that a server makes for itself has it.
# Besides a file, DEVICED_CA can hold a fingerprint, or a word that turns TLS off.
PREFIX, PLAINTEXT = "sha256:", "none"


def fingerprint(pem: bytes) -> str:
    return PREFIX + hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem.decode())).hexdigest()


def fetch(address: TcpAddress, expected: str, seconds: float | None) -> bytes:
    """Returns the certificate, as a root for gRPC, which cannot pin. It sends nothing else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection((address.host.strip("[]"), address.port), seconds) as plain,
        context.wrap_socket(plain) as secured,
    ):
        pem = ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True) or b"").encode()
    if fingerprint(pem) != expected:
        raise Unauthenticated(
            f"the server at {address} has another certificate than DEVICED_CA names: either it has "
            "lost its state directory, or it is an impostor",
            "WRONG_CERTIFICATE",
        )
    return pem
