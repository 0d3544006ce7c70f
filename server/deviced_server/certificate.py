"""The certificate that a server makes for itself, when it is given none."""

import contextlib
import datetime
import os
import socket
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deviced.common.errors import InvalidArgument
from deviced.common.pinning import SERVER_NAME

_YEARS = 20  # Clients pin it, so its expiry would protect nothing and stop them all.


def own_key_pair(directory: Path) -> tuple[bytes, bytes]:
    """Returns the key and the certificate, which `cert.pem` there holds too, for clients."""
    both = directory / "key-and-cert.pem"
    try:
        if not both.exists():
            with tempfile.NamedTemporaryFile(dir=directory) as draft:
                draft.write(_made())
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):  # Another server came first.
                    os.link(draft.name, both)
        key = both.read_bytes()
        serialization.load_pem_private_key(key, None)
        certificate = x509.load_pem_x509_certificate(key).public_bytes(serialization.Encoding.PEM)
        (directory / "cert.pem").write_bytes(certificate)
    except (OSError, ValueError) as cause:
        raise InvalidArgument(f"cannot make or use {both}: {cause}", "BAD_SETTING") from None
    return key, certificate


def _made() -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    hosts = dict.fromkeys(filter(str.isascii, [SERVER_NAME, "localhost", socket.gethostname()]))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=365 * _YEARS))
        .add_extension(x509.SubjectAlternativeName(list(map(x509.DNSName, hosts))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
