"""Several servers, under their devices' full names. Something else places and restarts them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from deviced.common.address import parse_address
from deviced.common.device_name import DeviceName
from deviced.common.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Unavailable,
)
from deviced.objects.client import Client, DeviceLike, name_of
from deviced.objects.executor import Executor
from deviced.objects.mode import Blocking, Mode, Scoped, waits
from deviced.objects.records import Device
from deviced.session import deadline
from deviced.session.blocking_transport import BlockingTransport
from deviced.session.connection import Connection, Options
from deviced.session.transport import Transport

# For each job, its tasks' addresses: in order, or by number.
Spec = Mapping[str, Sequence[str] | Mapping[int, str]]

ANSWER_SECONDS = 5.0


def connect_cluster(
    spec: Spec, *, answer_timeout: float = ANSWER_SECONDS, **options: Any
) -> "Cluster[Blocking]":
    """Joins servers that were started with the `--job` and `--task` that the spec gives them.

    Args:
        spec: As TensorFlow's: `{"worker": ["a:7411", "b:7411"], "ps": {3: "c:7411"}}`.
        answer_timeout: The seconds after which a silent server counts as dead, for one call.
        options: Those of `connect`. `token` and `ca` may be mappings, by address.
    """
    return Cluster(BlockingTransport, spec, answer_timeout, options)


class Cluster(Scoped[Mode]):
    """It connects to each server when first needed. A dead one costs only its own devices."""

    def __init__(
        self, kind: type[Transport], spec: Spec, answer_timeout: float, options: dict[str, Any]
    ) -> None:
        if not isinstance(answer_timeout, int | float) or not answer_timeout > 0:
            raise InvalidArgument("answer_timeout is a number of seconds", "BAD_TIMEOUT")
        self.on_close = contextlib.ExitStack()
        self._kind = kind
        self._members = [
            _Member(kind, *each, answer_timeout, options) for each in _tasks(spec).items()
        ]

    @property
    def _transport(self) -> type[Transport]:
        return self._kind

    @property
    def tasks(self) -> dict[str, str]:
        """Each server's address, by a name such as "/job:worker/task:0"."""
        return {str(each.task): each.address for each in self._members}

    def __repr__(self) -> str:
        return f"<Cluster of {len(self._members)} servers>"

    @waits
    async def list_devices(self, pattern: DeviceLike = "") -> list[Device]:
        """Lists the matching devices of the servers that answer. If none does, it raises."""
        found, failures = await self._search(pattern)
        if failures and len(failures) == len(self._candidates(pattern)):
            raise next(iter(failures.values()))
        return [device for _, device in found]

    @waits
    async def unreachable(self) -> dict[str, Error]:
        """Asks every server now, and returns why each that failed did, by task."""
        return {str(member.task): error for member, error in (await self._search(""))[1].items()}

    @waits
    async def lookup_device(self, name: DeviceLike) -> Device:
        """Returns the one device of this name, which may be short if only one server has such."""
        return (await self._lookup(name))[1]

    @waits
    async def get_or_create_executor(
        self, device: DeviceLike, *, sandbox: bool = False
    ) -> Executor[Mode]:
        """Its streams' `copy_from` takes arrays from the other servers too."""
        member, found = await self._lookup(device)
        with member.naming_itself():
            return await (await member.connected())._get_or_create_executor(found, sandbox)

    @waits
    async def client(self, task: str) -> Client[Mode]:
        """Returns the client of one server, such as "/job:worker/task:0"."""
        if len(members := self._candidates(task)) != 1:
            kind = InvalidArgument if members else NotFound
            raise kind(f"{task!r} must name just one of {', '.join(self.tasks)}")
        with members[0].naming_itself():
            return await members[0].connected()

    @waits
    async def close(self) -> None:
        """Closes each server's client."""
        await self._leave(cleanly=True)

    async def _leave(self, *, cleanly: bool) -> None:
        with self.on_close:
            await self._kind.gather([each.close() for each in self._members])

    def _candidates(self, name: DeviceLike) -> "list[_Member]":
        pattern = DeviceName.parse_loosely(name_of(name))
        return [each for each in self._members if pattern.is_compatible_with(each.task)]

    async def _search(
        self, name: DeviceLike
    ) -> "tuple[list[tuple[_Member, Device]], dict[_Member, Error]]":
        members, pattern = self._candidates(name), DeviceName.parse_loosely(name_of(name))
        answers = dict(
            zip(members, await self._kind.gather([x.devices() for x in members]), strict=True)
        )
        listed = (
            (member, x) for member, its in answers.items() if isinstance(its, list) for x in its
        )
        found = [(member, x) for member, x in listed if pattern.matches(DeviceName.parse(x.name))]
        return found, {member: x for member, x in answers.items() if isinstance(x, Error)}

    async def _lookup(self, name: DeviceLike) -> "tuple[_Member, Device]":
        found, failures = await self._search(name)
        # A name stays ambiguous while a server that had such a device is down.
        pattern = DeviceName.parse_loosely(name_of(name))
        names = [device.name for _, device in found]
        names += [str(x) for member in failures for x in member.known if pattern.matches(x)]
        if len(names) > 1:
            message = f"{name_of(name)!r} is ambiguous: it matches {', '.join(sorted(names))}"
            raise InvalidArgument(message, "AMBIGUOUS_DEVICE")
        if found and (silent := [each for each in failures if not each.known]):
            raise InvalidArgument(
                f"{name_of(name)!r} may be ambiguous, as {silent[0].task} has never answered; "
                f"write {names[0]} ({failures[silent[0]]})",
                "AMBIGUOUS_DEVICE",
            )
        if found:
            return found[0]
        for member, error in failures.items():
            if not member.known or any(map(pattern.matches, member.known)):
                raise error
        message = f"{name_of(name)!r} is no device of {', '.join(self.tasks)}"
        raise NotFound(message, "UNKNOWN_DEVICE")


class _Member:
    def __init__(
        self,
        kind: type[Transport],
        task: DeviceName,
        address: str,
        seconds: float,
        options: dict[str, Any],
    ) -> None:
        self.task, self.address = task, address
        self.known: list[DeviceName] = []  # Its devices, when it last answered.
        self._kind, self._seconds = kind, seconds
        own: dict[str, Any] = {
            name: x.get(address) if isinstance(x, Mapping) else x for name, x in options.items()
        }
        self._options = Options(address, **own)
        self._client: Client[Any] | None = None
        self._is_closed = False

    async def connected(self) -> Client[Any]:
        if self._client is None and not self._is_closed:
            with deadline.timeout(self._seconds + self._options.wait):
                connection = await Connection.open(self._kind, self._options, str(self.task))
            if self._client is None and not self._is_closed:
                self._client = Client(connection)
            else:  # Another thread or task came first.
                await connection.close()
        if self._client is None:
            raise FailedPrecondition("the cluster has been closed", "CLOSED")
        return self._client

    async def devices(self) -> list[Device] | Error:
        try:
            with self.naming_itself():
                client = await self.connected()
                with deadline.timeout(self._seconds):
                    devices = await client._list_devices("")
        except (FailedPrecondition, DeadlineExceeded):
            raise
        except Error as error:
            return error
        self.known = [DeviceName.parse(each.name) for each in devices]
        if not self.task.matches(first := self.known[0]):
            raise FailedPrecondition(
                f"the server at {self.address} is /job:{first.job}/task:{first.task}, and not "
                f"{self.task}; start it with --job {self.task.job} --task {self.task.task}",
                "WRONG_TASK",
            )
        return devices

    @contextlib.contextmanager
    def naming_itself(self) -> Iterator[None]:
        try:
            yield
        except DeadlineExceeded:
            if deadline.has_passed():  # The caller's own.
                raise
            message = f"{self.task} at {self.address} did not answer within {self._seconds:g} s"
            raise Unavailable(message, task=self.task) from None
        except Error as error:
            metadata = error.metadata | {"task": self.task}
            message = str(error) if "task" in error.metadata else f"{self.task}: {error}"
            raise type(error)(message, error.reason, **metadata) from None

    async def close(self) -> None:
        self._is_closed = True
        if self._client is not None:
            with deadline.timeout(self._seconds):
                await self._client._connection.close()


def _tasks(spec: Any) -> dict[DeviceName, str]:
    """It also takes a `tf.train.ClusterSpec`."""
    spec = spec.as_dict() if hasattr(spec, "as_dict") else spec
    tasks = {}
    for job, given in spec.items() if isinstance(spec, Mapping) else ():
        if isinstance(given, str) or not isinstance(given, Sequence | Mapping):
            raise InvalidArgument(f"the job {job!r} takes a list of addresses", "BAD_CLUSTER")
        for number, address in given.items() if isinstance(given, Mapping) else enumerate(given):
            parse_address(str(address))
            tasks[DeviceName.parse(f"/job:{job}/task:{number}")] = address
    if not tasks:
        raise InvalidArgument('a cluster spec is as in {"worker": ["host:7411"]}', "BAD_CLUSTER")
    return tasks
