"""`deviced-server`: starts, serves until told to stop, and drains."""

import asyncio
import gc
import os
import resource
import signal
import sys

import uvloop

from deviced.common import background
from deviced.common.allocator import keep_message_buffers, return_freed_memory, use_one_arena
from deviced.common.errors import Error
from deviced_server import logs
from deviced_server.core.device_manager import DeviceManager
from deviced_server.core.identities import Identities
from deviced_server.core.model_store import ModelStore
from deviced_server.core.primitive_cache import PrimitiveCache
from deviced_server.core.runtime import ExecutorSettings, Runtime
from deviced_server.core.token_files import TokenFiles
from deviced_server.discovery import discover
from deviced_server.executor.link_pb2 import Open
from deviced_server.rpc.frontend import Frontend
from deviced_server.settings import Settings, read_settings
from deviced_server.state import open_folder
from deviced_server.tls import Tls

_TRIM_SECONDS = 3
_HOW_TO_CONNECT = """\
It uses a certificate of its own. Clients trust it with DEVICED_CA={ca}
Run `deviced token create NAME` here, which prints all that a client needs."""


def main() -> None:
    try:
        settings = read_settings()
        logs.start(settings.log_level, settings.log_format == "json")
        tls = Tls.choose(settings)
        _tune_process()
        findings = discover(settings.host_devices, settings.host_memory, settings.accelerators)
        for finding in findings:
            for problem in finding.problems:
                logs.info("a back end found a lack", backend=finding.backend, problem=problem)
        uvloop.run(serve(settings, tls, DeviceManager(settings.task_name, findings)))
    except Error as error:
        sys.exit(f"deviced-server: {error}")


def _tune_process() -> None:
    # Each client takes two descriptors, and in an executor, which inherits this, so does each view.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    keep_message_buffers()
    use_one_arena()


async def serve(settings: Settings, tls: Tls, devices: DeviceManager) -> None:
    cache = PrimitiveCache(settings.primitive_cache_capacity, settings.primitive_cache_bytes)
    tokens = TokenFiles(open_folder(settings.state_dir, "tokens"))
    identities = Identities(tokens, settings.admin_token, settings.quotas)
    runtime = Runtime(settings.job, devices, cache, identities, _executor_settings(settings))
    frontend = Frontend(runtime, settings, tls)
    background.start(identities.follow_files())
    background.start(_trim_now_and_then())
    stop_requested = _watch_for_stop(settings.stop_with_stdin)
    try:
        addresses = await frontend.start()
        print(*(f"deviced-server is listening on {a}" for a in addresses), sep="\n", flush=True)
        if tls.own:
            print(_HOW_TO_CONNECT.format(ca=tls.ca), flush=True)
        await stop_requested.wait()
        stop_requested.clear()
        logs.info("draining; signal again to stop now", seconds=settings.drain_seconds)
        await frontend.report_not_serving()
        ends = [asyncio.create_task(each) for each in (runtime.drain(), stop_requested.wait())]
        await asyncio.wait(ends, timeout=settings.drain_seconds, return_when="FIRST_COMPLETED")
    finally:
        await runtime.close()
        await frontend.stop()


async def _trim_now_and_then() -> None:
    """Or the server would keep the size of its busiest moment.

    A failed transfer's traceback holds chunks in a cycle, and Python counts objects, not bytes.
    """
    gc.freeze()  # So that a collection looks only at what has come since.
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        gc.collect()
        return_freed_memory()


def _executor_settings(settings: Settings) -> ExecutorSettings:
    compiled, models = (
        open_folder(settings.state_dir, name) if capacity else None
        for name, capacity in (
            ("compiled", settings.disk_cache_bytes),
            ("models", settings.model_cache_bytes),
        )
    )
    opening = Open(logs_json=settings.log_format == "json")
    if compiled:
        opening.cache_directory, opening.cache_bytes = bytes(compiled), settings.disk_cache_bytes
    store = ModelStore(models, settings.model_cache_bytes)
    return ExecutorSettings(opening, settings.sandbox_idle_seconds, store, settings.models)


def _watch_for_stop(watch_stdin: bool) -> asyncio.Event:
    loop, requested = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, requested.set)

    def read_stdin() -> None:
        if not os.read(sys.stdin.fileno(), 4096):
            loop.remove_reader(sys.stdin)
            requested.set()

    if watch_stdin:
        loop.add_reader(sys.stdin, read_stdin)
    return requested


if __name__ == "__main__":
    main()
