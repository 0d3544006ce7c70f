"""What each subcommand does. Each takes the client and its own arguments, and returns a report."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from deviced.cli.output import Report, fields, plain, progress_bar
from deviced.common.errors import InvalidArgument
from deviced.common.model import OnnxModel
from deviced.common.spec import Spec
from deviced.objects.array import Array
from deviced.objects.client import Client
from deviced.objects.container import Storable
from deviced.objects.executor import Executor
from deviced.objects.stream import Stream


def info(client: Client) -> Report:
    """show the server's version and limits"""
    return Report(fields(client.server_info()))


def devices(client: Client, pattern: str) -> Report:
    """list the devices"""
    found = [fields(each) for each in client.list_devices(pattern)]
    columns = ["name", "memory_limit", "physical_device_desc"]
    return Report(found, columns, "no device matches")


def lookup(client: Client, device: str) -> Report:
    """show one device in full"""
    return Report(fields(client.lookup_device(device)))


def state(client: Client, device: str) -> Report:
    """show a device's load and sensors"""
    return Report(fields(client.device_state(device)))


def doctor(client: Client) -> Report:
    """say what each back end found, what it did not, and what to install"""
    findings, lines = client.diagnose(), []
    for finding in findings:
        lines.append(f"{finding.backend}: {len(finding.devices) or 'none'} found")
        for each in finding.devices:
            lacks = ", ".join(each.description.lacks)
            lines.append(
                f"  {each.local_name}  {each.physical_device_desc}{lacks and f'; lacks {lacks}'}"
            )
            lines += [f"    unhealthy: {each.fault}"] * bool(each.fault)
        lines += [f"  {each}" for each in finding.problems]
    return Report(list(map(fields, findings)), text="\n".join(map(plain, lines)))


def executors(client: Client) -> Report:
    """list, open or close executors"""
    columns = ["id", "device", "sandbox", "pid", "memory_in_use", "streams", "queued_commands"]
    found = [_executor_fields(each) for each in client.list_executors()]
    return Report(found, columns, "no executor is open")


def open_executor(client: Client, device: str, sandbox: bool) -> Report:
    """open a device, unless it is open"""
    return Report(_executor_fields(client.get_or_create_executor(device, sandbox=sandbox)))


def close_executor(client: Client, device: str, sandbox: bool) -> Report:
    """end a device's executor, with its arrays and containers"""
    client.get_executor(device, sandbox=sandbox).close()
    return executors(client)


def drain(client: Client, device: str, deadline: float) -> Report:
    """let a device's work end, close it, and keep it closed"""
    return Report({"device": device, "in_time": client.drain_device(device, deadline)})


def resume(client: Client, device: str) -> Report:
    """let a drained device be opened again"""
    client.resume_device(device)
    return Report({"device": device, "healthy": client.lookup_device(device).healthy})


def timeline(client: Client, file: str, seconds: float) -> Report:
    """record the streams' work in a new file, which Perfetto opens"""
    with _new_file(file) as out:
        trace = client.timeline(seconds)
        out.write(json.dumps(trace).encode())
    spans = sum(each["ph"] == "X" for each in trace["traceEvents"])
    return Report({"file": file, "spans": spans, **trace["otherData"]})


def cache(client: Client) -> Report:
    """show, list, resize or clear the primitive cache"""
    return Report(fields(client.primitive_cache.stats()))


def list_cache(client: Client) -> Report:
    """list the cached primitives"""
    entries = client.primitive_cache.entries()
    found = [{**vars(each), "descriptor": each.descriptor.title} for each in entries]
    return Report(
        found, ["executor_id", "digest", "hits", "size_bytes", "descriptor"], "the cache is empty"
    )


def set_capacity(client: Client, entries: int | None, size: int | None) -> Report:
    """bound the cache's entries, bytes or both; 0 turns it off"""
    if entries is None and size is None:
        raise InvalidArgument("give a number of entries, --bytes, or both")
    client.primitive_cache.set_capacity(entries, bytes=size)
    return cache(client)


def clear_cache(client: Client) -> Report:
    """evict every primitive"""
    client.primitive_cache.clear()
    return cache(client)


def containers(client: Client) -> Report:
    """list, show, fill or clear containers"""
    found = [fields(each) for each in client.list_containers()]
    return Report(
        found,
        ["device", "name", "resources", "size_bytes", "owner", "shared_with"],
        "there is no container",
    )


def show_container(client: Client, name: str) -> Report:
    """list what a container holds, on every device"""
    found = []
    own = ("", client.identity().name)
    for executor in (each for each in client.list_executors() if each.identity in own):
        for key, held in executor.container(name).describe().items():
            value = held if isinstance(held, Spec) else held.title
            found.append({"device": executor.device.name, "name": key, "value": str(value)})
    return Report(found, ["device", "name", "value"], "the container is empty or absent")


def put_array(client: Client, container: str, name: str, file: str, device: str) -> Report:
    """store a .npy file's array or a .onnx model in a container, in place of any of that name"""
    executor = client.get_or_create_executor(device)
    value: Storable
    if file.lower().endswith(".onnx"):
        value = executor.get_or_create_primitive(OnnxModel(file))
    else:
        values = read_array(file)
        with progress_bar(name, values.nbytes) as progress:
            value = executor.create_stream().upload(values, progress=progress)
    executor.container(container).update({name: value})
    return show_container(client, container)


def get_array(client: Client, container: str, name: str, file: str, device: str) -> Report:
    """write a container's array to a new .npy file"""
    executor = client.get_executor(device)
    if not isinstance(array := executor.container(container).get(name), Array):
        raise InvalidArgument(f"{name!r} is a primitive, and no array")
    write_array(executor.create_stream(), array, name, file)
    return Report({"file": file, "value": str(array._spec)})


def read_array(file: str) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.lib.format.open_memmap(file, "r")
    except ValueError as cause:
        raise InvalidArgument(f"{file} is not a .npy file of numbers: {cause}") from None
    if values.dtype.kind == "V":
        raise InvalidArgument(f"{file} does not name its element type; save bfloat16 as float32")
    return values


def write_array(stream: Stream, array: Array, name: str, file: str) -> None:
    with _new_file(file) as out:
        with progress_bar(name, array.nbytes) as progress:
            values = stream.download(array, progress=progress)
        # The format has no name for bfloat16, and float32 loses nothing of it.
        np.save(out, values.astype(np.float32) if array._spec.is_for_storage else values)


def share_container(client: Client, name: str, identities: list[str], device: str) -> Report:
    """say which identities may read a container: names, '*' for all, or none"""
    client.get_executor(device).container(name).share(identities)
    return containers(client)


def clear_containers(client: Client, names: list[str]) -> Report:
    """drop containers on every device; with no name, the default one"""
    client.clear_containers(names)
    return containers(client)


def clients(client: Client) -> Report:
    """list or evict clients"""
    found = [fields(each) for each in client.list_clients() if each.id != client.id]
    columns = ["id", "name", "pid", "peer", "age_seconds", "streams", "arrays", "array_bytes"]
    columns += ["busy_seconds", "identity"]
    return Report(found, columns, "no other client is connected")


def evict_client(client: Client, client_id: int) -> Report:
    """end a client's lease, and free all that it holds"""
    client.evict_client(client_id)
    return clients(client)


@contextlib.contextmanager
def _new_file(file: str) -> Iterator[BinaryIO]:
    with open(file, "xb") as out, contextlib.ExitStack() as on_failure:
        on_failure.callback(os.remove, file)
        yield out
        on_failure.pop_all()


def _executor_fields(executor: Executor) -> dict[str, object]:
    identity = {"id": executor.id, "device": executor.device.name, "pid": executor.pid}
    return (
        identity
        | {"sandbox": executor.sandbox, "identity": executor.identity}
        | fields(executor.stats())
    )
