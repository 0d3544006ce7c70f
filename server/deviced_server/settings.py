"""Settings from flags, variables and the config file. A bad one is refused by name."""

import argparse
import difflib
import grp
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from deviced.common import device_name
from deviced.common.address import Address, TcpAddress, UnixAddress, default_address, parse_address
from deviced.common.device_name import DeviceName
from deviced.common.errors import Error, InvalidArgument
from deviced.common.quotas import QUOTAS
from deviced.common.sizes import parse_seconds, parse_size
from deviced.v1.identity_pb2 import Quotas
from deviced_server.backend_list import ACCELERATORS
from deviced_server.config import read_config
from deviced_server.core.models import Preload
from deviced_server.state import default_state_dir

_MAX_HOST_DEVICES = 1024
_MAX_INT64 = 2**63 - 1


@dataclass(frozen=True)
class Settings:
    listen: list[Address]
    lane: bool
    job: str
    replica: int
    task: int
    host_devices: int
    host_memory: int
    accelerators: list[str]
    sandbox_idle_seconds: float
    primitive_cache_capacity: int
    primitive_cache_bytes: int
    state_dir: Path
    disk_cache_bytes: int
    model_cache_bytes: int
    models: list[Preload]
    drain_seconds: float
    log_level: str
    stop_with_stdin: bool
    admin_token: str
    tls_cert: Path | None
    tls_key: Path | None
    plaintext: bool
    socket_group: str
    quotas: Quotas
    metrics: TcpAddress | None
    log_format: str

    @property
    def task_name(self) -> DeviceName:
        return DeviceName(self.job, self.replica, self.task)


def _bounded(
    lowest: int, highest: int, parse: Callable[[str], float] = int
) -> Callable[[str], float]:
    def read(text: str) -> float:
        if parse is int and not re.fullmatch(r"-?[0-9]+", text):
            raise ValueError(f"{text!r} is not a whole number")
        if not lowest <= (number := parse(text)) <= highest:
            raise ValueError(f"{text} is not between {lowest} and {highest}")
        return number

    return read


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return read


def _switch(text: str) -> bool:
    on, off = ("on", "true", "1"), ("off", "false", "0")
    if text.lower() not in on + off:
        raise ValueError(f"{text!r} is neither on nor off")
    return text.lower() in on


def _addresses(text: str) -> list[Address]:
    return [parse_address(each) for each in text.split(",")]


def _tcp_address(text: str) -> TcpAddress:
    if not isinstance(address := parse_address(text), TcpAddress):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return address


def _group(text: str) -> str:
    try:
        return (grp.getgrgid(int(text)) if text.isdecimal() else grp.getgrnam(text)).gr_name
    except (KeyError, OverflowError):
        raise ValueError(f"there is no group {text!r}") from None


def _accelerators(text: str) -> list[str]:
    names = [] if text.lower() == "none" else [each.strip().lower() for each in text.split(",")]
    if unknown := [each for each in names if each not in ACCELERATORS]:
        raise ValueError(f"{unknown[0]!r} is not among {', '.join(ACCELERATORS)} and none")
    return names


def _file(text: str) -> Path:
    (path := Path(text).expanduser()).open("rb").close()
    return path


class _Option(NamedTuple):
    name: str
    metavar: str
    read: Callable[[str], Any]
    default: Any
    help: str

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"DEVICED_{self.name.upper()}"


_index = _bounded(0, device_name.MAX_NUMBER)
_size = _bounded(0, _MAX_INT64, parse_size)
_job = _matching(device_name.WORD, "a letter followed by letters, digits and '_'")
_level = _matching("(?i)debug|info|warning|error", "debug, info, warning or error")

# fmt: off
_OPTIONS = [
    _Option("listen", "ADDRESS", _addresses, None,
            "unix:PATH or HOST:PORT; may be repeated (default: this user's private socket)"),
    _Option("lane", "on|off", _switch, True,
            "offer clients of a Unix socket the quicker lane beside it, and shared memory"),
    _Option("job", "NAME", _job, "localhost", "the job in devices' names"),
    _Option("replica", "N", _index, 0, "the replica in devices' names"),
    _Option("task", "N", _index, 0, "the task in devices' names"),
    _Option("host_devices", "N", _bounded(1, _MAX_HOST_DEVICES), 1,
            "split the host's cores and memory into N devices"),
    _Option("host_memory", "SIZE", _size, 0,
            "memory for arrays on all host devices together; 0 means 80%% of what there is"),
    _Option("accelerators", "LIST", _accelerators, list(ACCELERATORS),
            "the back ends to look for, or none"),
    _Option("sandbox_idle_seconds", "TIME", _bounded(1, 86_400, parse_seconds), 600,
            "how long a sandbox in which nobody holds anything stays open"),
    _Option("primitive_cache_capacity", "N", _bounded(0, _MAX_INT64), 1024,
            "the most cached primitives; 0 turns the cache off"),
    _Option("primitive_cache_bytes", "SIZE", _size, 1 << 30, "the most bytes of cached primitives"),
    _Option("state_dir", "DIR", lambda text: Path(text).expanduser(), None,
            "where code, models and tokens are kept (default: ~/.local/state/deviced)"),
    _Option("disk_cache_bytes", "SIZE", _size, 1 << 30,
            "the most bytes of compiled graphs there; 0 keeps none"),
    _Option("model_cache_bytes", "SIZE", _size, 16 << 30,
            "the most bytes of models' files there; 0 keeps none"),
    _Option("tls_cert", "FILE", _file, None, "a PEM certificate chain for the TCP addresses"),
    _Option("tls_key", "FILE", _file, None, "the certificate's PEM key"),
    _Option("plaintext", "on|off", _switch, False,
            "use no TLS beyond loopback, as behind a service mesh"),
    _Option("socket_group", "GROUP", _group, "",
            "let this group's users connect to the Unix sockets, with the role run"),
    *(_Option(f"quota_{x.flag}", x.metavar, _bounded(0, _MAX_INT64, x.parse), x.default,
              f"for each identity but admins: {x.meaning}") for x in QUOTAS),
    _Option("metrics", "HOST:PORT", _tcp_address, None, "serve Prometheus metrics there"),
    _Option("log_format", "FORMAT", _matching("text|json", "text or json"), "text", "text or json"),
    _Option("drain_seconds", "TIME", _bounded(0, 86_400, parse_seconds), 10,
            "how long work under way may take after SIGTERM"),
    _Option("log_level", "LEVEL", _level, "info", "debug, info, warning or error"),
]
# fmt: on


def read_settings(arguments: Sequence[str] | None = None) -> Settings:
    given = _parser().parse_args(arguments)
    file = given.config or os.environ.get("DEVICED_CONFIG", "").strip()
    config, models = read_config(Path(file).expanduser()) if file else ({}, [])
    if unknown := config.keys() - {"admin_token", *(option.name for option in _OPTIONS)}:
        like = difflib.get_close_matches(min(unknown), [option.name for option in _OPTIONS], 1)
        hint = "".join(f"; is it {each}?" for each in like)
        raise InvalidArgument(f"{file}: there is no setting {min(unknown)!r}{hint}", "BAD_SETTING")
    values = {x.name: _read(x, getattr(given, x.name), config.get(x.name), file) for x in _OPTIONS}
    token = (os.environ.get("DEVICED_ADMIN_TOKEN") or config.get("admin_token", "")).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InvalidArgument("DEVICED_ADMIN_TOKEN must be ASCII, without spaces", "BAD_SETTING")
    if values["socket_group"]:
        _check_group(values)
    listen = values["listen"] = list(values["listen"] or ())
    # With no admin token, only a socket lets anybody in to make tokens.
    if not listen or not (token or any(isinstance(each, UnixAddress) for each in listen)):
        listen.append(default_address())
    values["state_dir"] = values["state_dir"] or default_state_dir()
    quotas = Quotas(**{x.name: int(values.pop(f"quota_{x.flag}")) for x in QUOTAS})
    return Settings(
        **values,
        quotas=quotas,
        models=models,
        stop_with_stdin=given.stop_with_stdin,
        admin_token=token,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "deviced-server",
        description="Shares this machine's devices among many processes.",
        epilog="Each option with a value also reads a variable: DEVICED_HOST_DEVICES for "
        "--host-devices, and so on. TCP clients need a token from `deviced token create`, or "
        "DEVICED_ADMIN_TOKEN.",
        allow_abbrev=False,
    )
    for option in _OPTIONS:
        shown = "on" if option.default is True else option.default
        shown = ",".join(shown) if isinstance(shown, list) else shown
        default = f" (default: {shown})" if shown else ""
        bare: dict[str, Any] = {"nargs": "?", "const": "on"} if option.read is _switch else {}
        parser.add_argument(
            option.flag, metavar=option.metavar, action="append", help=option.help + default, **bare
        )
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of these settings, and of models to load"
    )
    parser.add_argument(
        "--stop-with-stdin", action="store_true", help="stop when the pipe on standard input closes"
    )
    return parser


def _read(option: _Option, flags: list[str] | None, configured: str | None, file: str) -> Any:
    """A flag wins over its variable, and that over the file. An empty variable counts as unset."""
    if flags:
        source, text = option.flag, ",".join(flags) if option.name == "listen" else flags[-1]
    elif not (text := os.environ.get(source := option.variable, "")).strip():
        if configured is None:
            return option.default
        source, text = f"{file}: {option.name}", configured
        if option.metavar in ("FILE", "DIR"):  # A relative path starts at the file's folder.
            text = str(Path(file).expanduser().parent / Path(text).expanduser())
    try:
        return option.read(text.strip())
    except (ValueError, OSError, Error) as cause:
        raise InvalidArgument(f"{source}: {cause}", "BAD_SETTING") from None


def _check_group(values: dict[str, Any]) -> None:
    own_sockets = [x for x in values["listen"] or () if isinstance(x, UnixAddress)]
    if not own_sockets or not values["lane"]:
        raise InvalidArgument(
            "--socket-group needs the lane, and a --listen unix:PATH that the group can reach",
            "BAD_SETTING",
        )
