"""Chooses each TCP address's certificate: the one given, one of the server's own, or none."""

import ssl
from pathlib import Path
from typing import NamedTuple, Self

from deviced.common import pinning
from deviced.common.address import TcpAddress
from deviced.common.errors import InvalidArgument
from deviced_server.settings import Settings
from deviced_server.state import open_folder

KeyPair = tuple[bytes, bytes]  # A key and its certificate, in PEM.


class Tls(NamedTuple):
    given: KeyPair | None = None
    own: KeyPair | None = None
    ca: str = ""  # What clients beyond loopback need in DEVICED_CA, if the server knows.

    @classmethod
    def choose(cls, settings: Settings) -> Self:
        if settings.tls_cert or settings.tls_key:
            if settings.plaintext:
                raise InvalidArgument(
                    "--plaintext and --tls-cert exclude each other", "BAD_SETTING"
                )
            return cls(given=_read(settings.tls_cert, settings.tls_key))
        if all(each.is_local for each in settings.listen):
            return cls()
        if settings.plaintext:
            return cls(ca=pinning.PLAINTEXT)
        if (folder := open_folder(settings.state_dir, "tls")) is None:
            message = "listening beyond loopback needs a --state-dir to write to, or --tls-cert"
            raise InvalidArgument(message, "BAD_SETTING")
        from deviced_server.certificate import own_key_pair  # Only those who use it pay for it.

        own = own_key_pair(folder)
        return cls(own=own, ca=pinning.fingerprint(own[1]))

    def key_pair_for(self, address: TcpAddress) -> KeyPair | None:
        return self.given or (None if address.is_local else self.own)


def _read(certificate: Path | None, key: Path | None) -> KeyPair:
    if certificate is None or key is None:
        raise InvalidArgument("--tls-cert and --tls-key go together", "BAD_SETTING")
    try:
        # gRPC would only say that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as cause:
        raise InvalidArgument(
            f"--tls-cert and --tls-key are not a PEM certificate and its unencrypted key: {cause}",
            "BAD_SETTING",
        ) from None
    return key.read_bytes(), certificate.read_bytes()
