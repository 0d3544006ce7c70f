"""`deviced token` and `deviced whoami`."""

import re
import shlex
import socket

from deviced.cli.output import Report
from deviced.common.address import TcpAddress, parse_address
from deviced.common.errors import InvalidArgument
from deviced.common.quotas import QUOTAS
from deviced.objects.client import Client
from deviced.objects.records import Identity
from deviced.objects.tokens import Role

_EVERYWHERE = ("0.0.0.0", "[::]")


def whoami(client: Client) -> Report:
    """show this client's identity, role and quotas"""
    return Report(_described(client.identity()))


def tokens(client: Client) -> Report:
    """list, create, change or revoke tokens"""
    columns = ["name", "role", *(each.name for each in QUOTAS)]
    return Report(list(map(_described, client.tokens.list())), columns, "there is no token")


def create_token(
    client: Client, name: str, role: Role, host: str, **quotas: float | None
) -> Report:
    """make an identity, and print the variables by which a client connects as it"""
    info = client.server_info()
    ports = [x for x in map(parse_address, info.addresses) if isinstance(x, TcpAddress)]
    variables = {"DEVICED_TOKEN": client.tokens.create(name, role, **_given(quotas))}
    if address := min(ports, key=lambda each: each.is_local, default=None):
        host = host or (socket.gethostname() if address.host in _EVERYWHERE else address.host)
        host = f"[{host}]" if host.count(":") > 1 and not host.startswith("[") else host
        where = host if re.search(r":\d+$", host) else f"{host}:{address.port}"
        variables = {"DEVICED_ADDRESS": where, **variables}
        variables |= {"DEVICED_CA": info.ca} if info.ca else {}
    line = " ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items())
    return Report(variables, text=f"export {line}")


def set_quotas(client: Client, name: str, **quotas: float | None) -> Report:
    """change a token's quotas"""
    if not (given := _given(quotas)):
        raise InvalidArgument("give a quota, such as --memory 8GiB")
    client.tokens.set_quotas(name, **given)
    return tokens(client)


def revoke_token(client: Client, name: str) -> Report:
    """end an identity, with its clients, containers and primitives"""
    client.tokens.revoke(name)
    return Report({"revoked": name})


def _given(quotas: dict[str, float | None]) -> dict[str, int]:
    return {name: round(value) for name, value in quotas.items() if value is not None}


def _described(identity: Identity) -> dict[str, object]:
    return {"name": identity.name, "role": identity.role, **identity.quotas}
