"""`deviced`: reads the command line, and runs one subcommand against a server."""

import argparse
import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, get_args

from deviced.cli import access, commands
from deviced.cli.output import Report, plain
from deviced.cli.top import top as watch
from deviced.common.errors import Error, Unavailable
from deviced.common.quotas import QUOTAS
from deviced.common.sizes import parse_seconds, parse_size
from deviced.local import local_server
from deviced.objects.client import connect
from deviced.objects.tokens import Role


def main() -> None:
    arguments = vars(_parser().parse_args())
    run, as_json = arguments.pop("run"), arguments.pop("json", False)
    if as_json and run is watch:
        arguments["once"] = True
    address, ca = arguments.pop("address", None), arguments.pop("ca", None)
    try:
        with contextlib.ExitStack() as opened:
            try:
                client = connect(address, ca=ca, wait=arguments.pop("wait", 0))
            except Unavailable:
                if run is not commands.doctor or address or os.environ.get("DEVICED_ADDRESS"):
                    raise
                print("No server is running. One started here finds:", file=sys.stderr)
                client = connect(opened.enter_context(local_server()))
            report = run(opened.enter_context(client), **arguments)
    except KeyboardInterrupt:
        sys.exit(0 if run is watch else 130)
    except (Error, OSError) as error:
        sys.exit(f"deviced: {plain(str(error))}")
    with contextlib.suppress(BrokenPipeError), sys.stdout:  # As under `| head`.
        print(report.as_json() if as_json else report.as_text())


def _parser() -> argparse.ArgumentParser:
    # Taken at every level, so that they may stand anywhere on the line.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--address", help="unix:PATH or HOST:PORT (default: DEVICED_ADDRESS)")
    shared.add_argument("--ca", help="a CA's PEM file, sha256:..., or none (default: DEVICED_CA)")
    shared.add_argument(
        "--wait", metavar="TIME", type=_seconds, help="wait for the server to start"
    )
    shared.add_argument("--json", action="store_true", help="print JSON, with every field")

    def command(under: Any, name: str, run: Callable[..., Report]) -> argparse.ArgumentParser:
        made: argparse.ArgumentParser = under.add_parser(
            name, help=run.__doc__, description=run.__doc__, parents=[shared]
        )
        made.set_defaults(run=run)
        return made

    parser = argparse.ArgumentParser(
        "deviced",
        description="Inspects and manages a deviced server. On TCP, set DEVICED_TOKEN.",
        parents=[shared],
    )
    top = parser.add_subparsers(required=True, metavar="COMMAND")
    command(top, "info", commands.info)
    command(top, "devices", commands.devices).add_argument(
        "pattern", nargs="?", default="", help="such as 'gpu:*'"
    )
    command(top, "lookup", commands.lookup).add_argument("device", help="such as cpu:0")
    command(top, "state", commands.state).add_argument("device")
    command(top, "doctor", commands.doctor)

    actions = command(top, "executors", commands.executors).add_subparsers(metavar="ACTION")
    for name, run in (("open", commands.open_executor), ("close", commands.close_executor)):
        action = command(actions, name, run)
        action.add_argument("device")
        action.add_argument(
            "--sandbox", action="store_true", help="its sandbox, for source kernels"
        )

    actions = command(top, "cache", commands.cache).add_subparsers(metavar="ACTION")
    command(actions, "list", commands.list_cache)
    command(actions, "clear", commands.clear_cache)
    resize = command(actions, "set-capacity", commands.set_capacity)
    resize.add_argument("entries", nargs="?", type=int)
    resize.add_argument("--bytes", dest="size", type=_size, help="such as 512MiB")

    plan = command(top, "explain", _explain)
    plan.add_argument("graph", help="FILE.py:FUNCTION, MODULE:FUNCTION, or a cached graph's digest")
    plan.add_argument(
        "operands", nargs="*", help="such as 'float32[64,128]', or float for a number"
    )
    plan.add_argument("--device", default="cpu:0", help="default: cpu:0")
    plan.add_argument("--dot", action="store_true", help="print for Graphviz")
    plan.add_argument("--no-measure", dest="measure", action="store_false", help="run nothing")

    model = command(top, "run", _run_model)
    model.add_argument("model", help="a .onnx file")
    files: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=FILE"}
    model.add_argument("--input", dest="inputs", help="an input, from a .npy file", **files)
    model.add_argument("--output", dest="outputs", help="an output, to a new .npy file", **files)
    model.add_argument("--device", default="cpu:0", help="default: cpu:0")

    actions = command(top, "containers", commands.containers).add_subparsers(metavar="ACTION")
    command(actions, "show", _show_container).add_argument("name", nargs="?", default="")
    for name, move in (("put", _put_array), ("get", _get_array)):
        transfer = command(actions, name, move)
        transfer.add_argument("container")
        transfer.add_argument("name")
        transfer.add_argument("file", help="a .npy file, or to put, a .onnx one")
        transfer.add_argument("--device", default="cpu:0", help="default: cpu:0")
    sharing = command(actions, "share", commands.share_container)
    sharing.add_argument("name")
    sharing.add_argument("identities", nargs="*")
    sharing.add_argument("--device", default="cpu:0", help="default: cpu:0")
    command(actions, "clear", commands.clear_containers).add_argument("names", nargs="*")

    actions = command(top, "clients", commands.clients).add_subparsers(metavar="ACTION")
    command(actions, "evict", commands.evict_client).add_argument(
        "client_id", metavar="id", type=int
    )

    draining = command(top, "drain", commands.drain)
    draining.add_argument("device")
    draining.add_argument("--deadline", type=_seconds, default=60, help="default: 60s")
    command(top, "resume", commands.resume).add_argument("device")

    watching = command(top, "top", watch)
    watching.add_argument("--interval", type=_seconds, default=1, help="default: 1s")
    watching.add_argument("--once", action="store_true", help="print one view, and end")
    recording = command(top, "timeline", commands.timeline)
    recording.add_argument(
        "file", nargs="?", default="timeline.json", help="default: timeline.json"
    )
    recording.add_argument("--seconds", type=_seconds, default=5, help="default: 5s")

    command(top, "whoami", access.whoami)
    actions = command(top, "token", access.tokens).add_subparsers(metavar="ACTION")
    command(actions, "list", access.tokens)
    command(actions, "revoke", access.revoke_token).add_argument("name")
    creating = command(actions, "create", access.create_token)
    creating.add_argument("--role", choices=get_args(Role), default="run", help="default: run")
    creating.add_argument("--host", default="", help="HOST or HOST:PORT, as the client reaches it")
    for action in (creating, command(actions, "set", access.set_quotas)):
        action.add_argument("name")
        for each in QUOTAS:
            flag, read = f"--{each.flag.replace('_', '-')}", _explained(each.parse)
            action.add_argument(
                flag, dest=each.name, metavar=each.metavar, type=read, help=each.meaning
            )
    return parser


def _late(name: str, summary: str) -> Callable[..., Report]:
    """Stands in for a command that imports NumPy, so that the others start without it."""

    def run(*arguments: Any, **keywords: Any) -> Report:
        report: Report = pkgutil.resolve_name(f"deviced.cli.{name}")(*arguments, **keywords)
        return report

    run.__doc__ = summary
    return run


def _explained(parse: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            return parse(text)
        except ValueError as cause:
            raise argparse.ArgumentTypeError(cause) from None

    return read


_size, _seconds = _explained(parse_size), _explained(parse_seconds)
_explain = _late(
    "explain:explain", "show how a function is fused, with predicted and measured times"
)
_run_model = _late("run:run", "run an ONNX model, which the server loads once")
_show_container = _late("arrays:show_container", "list what a container holds, on every device")
_put_array = _late(
    "arrays:put_array",
    "store a .npy file's array or a .onnx model in a container, in place of any of that name",
)
_get_array = _late("arrays:get_array", "write a container's array to a new .npy file")
