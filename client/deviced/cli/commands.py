"""What each subcommand does. Each takes the client and its own arguments, and returns a report."""

import json
from typing import TYPE_CHECKING

from deviced.cli.output import Report, fields, new_file, plain
from deviced.common.errors import InvalidArgument
from deviced.objects.client import Client

if TYPE_CHECKING:
    from deviced.objects.executor import Executor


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
    with new_file(file) as out:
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


def _executor_fields(executor: "Executor") -> dict[str, object]:
    identity = {"id": executor.id, "device": executor.device.name, "pid": executor.pid}
    return (
        identity
        | {"sandbox": executor.sandbox, "identity": executor.identity}
        | fields(executor.stats())
    )
