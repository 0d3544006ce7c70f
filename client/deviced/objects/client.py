"""A connection to one server."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from deviced.common import limits
from deviced.common.device_name import DeviceName
from deviced.common.errors import NotFound
from deviced.objects.mode import Blocking, Healing, Mode, Scoped, spread, waits
from deviced.objects.primitive_cache import PrimitiveCache
from deviced.objects.records import (
    ClientInfo,
    ContainerInfo,
    Device,
    DeviceState,
    Finding,
    Identity,
    ServerInfo,
    device_record,
    identity_record,
    record,
    state_record,
)
from deviced.objects.timeline import as_trace
from deviced.objects.tokens import Tokens
from deviced.objects.watch import DeviceWatch
from deviced.session import deadline
from deviced.session.blocking_transport import BlockingTransport, run_to_end
from deviced.session.connection import Connection, Options
from deviced.session.session import Session
from deviced.v1 import container_pb2, device_pb2, executor_pb2, identity_pb2, lease_pb2, server_pb2

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

DeviceLike = str | DeviceName | Device


@spread(Options)
def connect(options: Options) -> "Client[Blocking]":
    """Connects to a server.

    Args:
        address: "unix:PATH" or "HOST:PORT". Default: DEVICED_ADDRESS, or this user's own socket.
        token: Needed on TCP. Default: DEVICED_TOKEN.
        ca: The PEM file or bytes by which to trust the server's TLS, its own certificate's
            "sha256:..." fingerprint, or "none" for plaintext. Default: DEVICED_CA.
        name: How `deviced clients` shows this client. Default: the program's name.
        wait: For how many seconds to wait for a server that is not up yet.
        lease_timeout: For how many seconds the server keeps a TCP client's arrays after its
            connection drops. Default: 60.
        reconnect_timeout: For how many seconds a call waits for a server that has gone.
    """
    return Client(run_to_end(Connection.open(BlockingTransport, options)))


class Client(Healing[Mode], Scoped[Mode]):
    """Threads may share it, and all that it hands out. Closing it frees all that it holds.

    If its lease ends, as when the server restarts, its next use starts another.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.address = str(self._session.transport.endpoint.address)
        self.primitive_cache: PrimitiveCache[Mode] = PrimitiveCache(connection)
        self.tokens: Tokens[Mode] = Tokens(connection)
        self._executors: dict[tuple[str, str], Executor[Mode]] = {}

    @property
    def id(self) -> int:
        """As `list_clients` shows it. Each lease has its own."""
        return self._session.client_id

    def __repr__(self) -> str:
        return f"<Client {self.id} of {self.address}{', closed' * self._session.is_closed}>"

    @waits
    async def close(self) -> None:
        """Drops this client's queued work and frees its handles. Containers stay."""
        await self._connection.close()

    async def _leave(self, *, cleanly: bool) -> None:
        await self._connection.close()

    # Devices

    @waits
    async def list_devices(self, pattern: DeviceLike = "") -> list[Device]:
        """Lists the devices that match a pattern such as "gpu:*", or all of them."""
        return await self._list_devices(pattern)

    async def _list_devices(self, pattern: DeviceLike) -> list[Device]:
        request = device_pb2.ListDevicesRequest(pattern=name_of(pattern))
        response = await self._connection.call(self._stubs.devices.ListDevices, request)
        return [device_record(each) for each in response.devices]

    @waits
    async def lookup_device(self, name: DeviceLike) -> Device:
        """Returns the one device of this name, or raises `NotFound`."""
        request = device_pb2.LookupDeviceRequest(name=name_of(name))
        response = await self._connection.call(self._stubs.devices.LookupDevice, request)
        return device_record(response.device)

    @waits
    async def num_device_type(self, device_type: str) -> int:
        """Counts the devices of a type, such as "GPU"."""
        request = device_pb2.NumDeviceTypeRequest(device_type=name_of(device_type))
        return (await self._connection.call(self._stubs.devices.NumDeviceType, request)).count

    @waits
    async def debug_string(self) -> str:
        """Returns each device's name on a line of its own."""
        request = device_pb2.DebugStringRequest()
        return (await self._connection.call(self._stubs.devices.DebugString, request)).text

    @waits
    async def device_mapping_string(self) -> str:
        """Returns a line "name -> physical description" for each device."""
        request = device_pb2.DeviceMappingStringRequest()
        return (await self._connection.call(self._stubs.devices.DeviceMappingString, request)).text

    @waits
    async def device_state(self, name: DeviceLike) -> DeviceState:
        """Reads the device's load and sensors, as far as its driver has any."""
        request = device_pb2.GetDeviceStateRequest(name=name_of(name))
        response = await self._connection.call(self._stubs.devices.GetDeviceState, request)
        return state_record(response.state)

    def watch_devices(
        self, pattern: DeviceLike = "", *, timeout: float | None = None
    ) -> DeviceWatch[Mode]:
        """Gives each matching device, and again whenever its `fault` or `incarnation` changes.

        `timeout` bounds the whole watch.
        """
        session = self._session
        with deadline.timeout(timeout):
            if session.transport.blocks:
                session = session.drive(self._connection.live())
            return DeviceWatch(session, name_of(pattern))

    @waits
    async def diagnose(self) -> list[Finding]:
        """Says what each back end found when the server started, and what it lacked."""
        request = device_pb2.DiagnoseRequest()
        response = await self._connection.call(self._stubs.devices.Diagnose, request)
        return [
            Finding(x.backend, tuple(map(device_record, x.devices)), tuple(x.problems))
            for x in response.findings
        ]

    # Executors

    @waits
    async def get_or_create_executor(
        self, device: DeviceLike, *, sandbox: bool = False
    ) -> "Executor[Mode]":
        """Returns the device's executor, which is opened once however many clients race.

        Its sandbox is a second one, for source kernels, whose faults cost the first nothing.
        """
        return await self._get_or_create_executor(device, sandbox)

    async def _get_or_create_executor(self, device: DeviceLike, sandbox: bool) -> "Executor[Mode]":
        request = executor_pb2.GetOrCreateExecutorRequest(device=name_of(device), sandbox=sandbox)
        session = await self._connection.live()
        response = await session.call(self._stubs.executors.GetOrCreateExecutor, request)
        await (executor := self._executor(session, response.executor))._renew_primitives()
        return executor

    @waits
    async def get_executor(self, device: DeviceLike, *, sandbox: bool = False) -> "Executor[Mode]":
        """Returns the device's executor if it is open, and raises `NotFound` otherwise."""
        request = executor_pb2.GetExecutorRequest(device=name_of(device), sandbox=sandbox)
        session = await self._connection.live()
        response = await session.call(self._stubs.executors.GetExecutor, request)
        return self._executor(session, response.executor)

    @waits
    async def list_executors(self) -> "list[Executor[Mode]]":
        """Lists the executors that are open."""
        request = executor_pb2.ListExecutorsRequest()
        session = await self._connection.live()
        response = await session.call(self._stubs.executors.ListExecutors, request)
        return [self._executor(session, each) for each in response.executors]

    @waits
    async def drain_device(self, device: DeviceLike, deadline: float = 60) -> bool:
        """Refuses new streams, waits up to `deadline` seconds for the work, and closes the device.

        Returns whether the work ended in time. The device stays closed until `resume_device`.
        """
        request = executor_pb2.DrainDeviceRequest(device=name_of(device), deadline_seconds=deadline)
        return (await self._connection.call(self._stubs.executors.DrainDevice, request)).in_time

    @waits
    async def resume_device(self, device: DeviceLike) -> None:
        """Lets a drained device be opened again."""
        request = executor_pb2.ResumeDeviceRequest(device=name_of(device))
        await self._connection.call(self._stubs.executors.ResumeDevice, request)

    def _executor(self, session: Session, info: executor_pb2.Executor) -> "Executor[Mode]":
        """One object for each device and sandbox, even if threads race here."""
        # Late, so that the `deviced` command is spared NumPy.
        from deviced.objects.executor import Executor

        place = info.device.name, info.identity
        executor = self._executors.get(place) or self._executors.setdefault(
            place, Executor(self._connection, session, info)
        )
        executor._follow(session, info)
        return executor

    # Containers

    @waits
    async def list_containers(self) -> list[ContainerInfo]:
        """Lists the containers that this identity may read, or for an admin, all, with totals."""
        request = container_pb2.ListContainersRequest()
        pages = await self._connection.pages(self._stubs.containers.ListContainers, request)
        found = (each for page in pages for each in page.containers)
        return [record(ContainerInfo, x, shared_with=tuple(x.shared_with)) for x in found]

    @waits
    async def clear_containers(self, names: Iterable[str] = ()) -> None:
        """Drops the named containers on every device, or with no names, the default one."""
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            limits.check_name("a container's name", name)
        request = container_pb2.ClearContainersRequest(containers=names)
        await self._connection.call(self._stubs.containers.ClearContainers, request)

    # The server and its clients

    @waits
    async def server_info(self) -> ServerInfo:
        """Returns the server's version, process id and limits."""
        request = server_pb2.GetServerInfoRequest()
        response = await self._connection.call(self._stubs.server.GetServerInfo, request)
        bounds, addresses = dict(sorted(response.limits.items())), tuple(response.addresses)
        return record(ServerInfo, response, limits=bounds, addresses=addresses)

    @waits
    async def identity(self) -> Identity:
        """Returns who the server takes this client for, with its role and quotas."""
        request = identity_pb2.GetIdentityRequest()
        response = await self._connection.call(self._stubs.identities.GetIdentity, request)
        return identity_record(response.identity)

    @waits
    async def timeline(self, seconds: float) -> dict[str, Any]:
        """Records what streams run. Written out as JSON, the result opens in Perfetto."""
        request, responses = server_pb2.RecordTimelineRequest(seconds=seconds), []
        session = await self._connection.live()
        with session.responses(self._stubs.server.RecordTimeline, request) as read:
            while (response := await read()) is not None:
                responses.append(response)
        return as_trace(responses)

    @waits
    async def list_clients(self) -> list[ClientInfo]:
        """Lists the server's clients, this one included, with what each holds."""
        request = lease_pb2.ListClientsRequest()
        pages = await self._connection.pages(self._stubs.leases.ListClients, request)
        return [record(ClientInfo, each) for page in pages for each in page.clients]

    @waits
    async def evict_client(self, client_id: int) -> None:
        """Ends a client's lease, and frees all that it holds. It does not reconnect by itself."""
        if not 0 <= client_id < 1 << 64:
            raise NotFound(f"there is no client {client_id}", "UNKNOWN_CLIENT")
        request = lease_pb2.EvictClientRequest(client_id=client_id)
        await self._connection.call(self._stubs.leases.EvictClient, request)


def name_of(device: DeviceLike) -> str:
    if isinstance(device, Device):
        return device.name
    if isinstance(device, DeviceName):
        # Its text leaves out an id that has no type.
        lone_id = device.type is None and device.id is not None
        return f"{device}/device:*:{device.id}" if lone_id else str(device)
    limits.check_name("a device's name", device)
    return device
