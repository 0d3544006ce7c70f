"""An ordered queue of work on one executor."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deviced.common import limits
from deviced.common.errors import Cancelled, Error, InvalidArgument
from deviced.common.graph import Graph
from deviced.common.kernel import DEFAULT_TIMEOUT_SECONDS
from deviced.common.ops import Op
from deviced.common.spec import Spec
from deviced.habits.base import holds_device_arrays
from deviced.objects import copies, current, launches, runs, uploads
from deviced.objects.array import Array
from deviced.objects.credit import Credit
from deviced.objects.event import Event
from deviced.objects.handle import Handle, check_type
from deviced.objects.mode import Async, Blocking, Mode, Opening, Scoped, waits
from deviced.objects.primitive import Primitive
from deviced.objects.records import ComputeCapability
from deviced.objects.uploads import Progress
from deviced.session import deadline
from deviced.v1 import error_pb2, stream_pb2
from deviced.v1.queue_pb2 import Cancel, Command, NewStream, Upload

if TYPE_CHECKING:
    from deviced.objects.executor import Executor
    from deviced.objects.tenancy import Tenancy

Priority = Literal["lowest", "default", "highest"] | int

_NAMED_PRIORITIES = {"highest": -(2**31), "default": 0, "lowest": 2**31 - 1}


class Stream(Handle, Scoped[Mode]):
    """Runs its work in order, and concurrently with other streams.

    Queueing returns at once, unless some thousands of commands are waiting. The first failure stays
    for good, and skips all later work. In a `with` block it is the current stream, on which NumPy's
    operators queue. At the end a stream is synced and closed, and a sub-stream is returned.
    """

    _ENDED = "closed or returned"

    def __init__(
        self,
        tenancy: "Tenancy",
        parent: "Executor[Mode] | None",
        name: str,
        priority: Priority,
        lender: "Stream[Mode] | None" = None,
    ) -> None:
        """A default stream, which no user sees, has no parent."""
        self._parent = parent
        self._name = name
        self._priority = priority
        self._lender = lender
        self._loans: weakref.WeakSet[Stream[Mode]] = weakref.WeakSet()
        self._last_error: error_pb2.Error | None = None
        self._has_model = False
        self._bind(tenancy)

    @classmethod
    def create(
        cls, tenancy: "Tenancy", parent: "Executor[Mode] | None", name: str, priority: Priority
    ) -> "Stream[Mode]":
        (stream := cls(tenancy, parent, name, priority))._make()
        return stream

    def _bind(self, tenancy: "Tenancy") -> None:
        super().__init__(tenancy, tenancy.session.new_handle())
        self._session, self._queue, self._id = tenancy.session, tenancy.queue, self._handle
        self._queue.stream_errors[self._handle] = None
        self._credit = Credit(tenancy, self._handle)

    def _make(self) -> None:
        settings = NewStream(name=self._name, priority=priority_number(self._priority))
        self._add(Command(stream=self._handle, create=settings))

    async def __aenter__(self) -> Self:
        """Under asyncio, this is the first chance to wait for an executor that was lost."""
        is_unused = self._credit.spent <= limits.COMMAND_WEIGHT and not self._loans
        if self._handle and self._lender is None and is_unused and not self._transport.blocks:
            tenancy = await self.parent._live()
            if tenancy is not self._tenancy:
                self._bind(tenancy)
                self._make()
        return await super().__aenter__()

    def __del__(self) -> None:
        self._queue.stream_errors.pop(self._handle, None)
        super().__del__()

    def __repr__(self) -> str:
        state = "closed" if not self._handle else "ok" if self.ok() else "failed"
        return f"<Stream {self._id} {self._name!r} on {self._tenancy.place}, {state}>"

    # State

    @property
    def id(self) -> int:
        """Unique within its client. A sub-stream that is lent again has the same one."""
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        limits.check_name("a stream's name", name)
        self._queue.add(Command(stream=self._live_handle(), set_name=name))
        self._name = name

    @property
    def parent(self) -> "Executor[Mode]":
        assert self._parent is not None
        return self._parent

    @property
    def priority(self) -> Priority:
        return self._priority

    @property
    def platform_handle(self) -> Any:
        """The driver's own stream, as a number within the executor. The host has None.

        On an accelerator this asks the server, so under asyncio it is awaited there.
        """
        if self._tenancy.device.device_type == "CPU":
            return None
        return self._session.drive(self._platform_handle())

    @property
    def cuda_compute_capability(self) -> ComputeCapability:
        return self._tenancy.device.description.cuda_compute_capability

    @property
    def rocm_compute_capability(self) -> str:
        return self._tenancy.device.description.rocm_compute_capability

    @property
    def error(self) -> Error | None:
        """The first failure that the server has reported so far. `sync` waits for the report."""
        self._queue.poll()
        error = self._queue.stream_errors.get(self._handle, self._last_error) or self._queue.failure
        return None if error is None else Error.from_proto(error)

    def ok(self) -> bool:
        """Says whether there is no `error` so far."""
        return self.error is None

    # Work

    @overload
    def run(
        self, op: Literal["top_k"], /, *operands: Any, **attributes: Any
    ) -> tuple[Array, Array]: ...
    @overload
    def run(self, op: str, /, *operands: Any, **attributes: Any) -> Array: ...
    @overload
    def run(self, op: Op | Graph | Primitive, /, *operands: Any, **inputs: Any) -> Any: ...
    @overload
    def run(self, op: Callable[..., Any], /, *operands: Any, **attributes: Any) -> Any: ...
    def run(self, op: Any, /, *operands: Any, **attributes: Any) -> Any:
        """Queues an op, a primitive or a NumPy function, and returns its result or results.

        A model takes a dict of inputs, and gives a dict of outputs.

        An operand is an Array, a Python number, or anything that `upload` takes. A function is
        traced at each call and compiled once, and gets its keyword arguments as they are.
        """
        return runs.run(self, op, operands, attributes)

    def launch(
        self,
        kernel: Primitive,
        /,
        *arguments: Any,
        grid: launches.Sizes,
        block: launches.Sizes,
        shared_bytes: int = 0,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> Any:
        """Queues a source kernel, and returns its Out and InOut arguments: one Array, or a tuple.

        `grid` counts blocks, and `block` a block's threads. A kernel that outruns its `timeout`,
        in seconds, ends its sandbox. What it prints goes to this process's standard output.
        """
        return launches.launch(self, kernel, arguments, grid, block, shared_bytes, timeout)

    def upload(self, value: ArrayLike, *, progress: Progress | None = None) -> Array:
        """Queues a copy of `value` to the device. The caller may change its own at once."""
        if type(value) is not np.ndarray and holds_device_arrays([value]):
            message = "an Array or a traced value is on a device already; use copy_from or np.stack"
            raise InvalidArgument(message, "BAD_ARRAY")
        host = uploads.as_host_array(value)
        array, command = self._declare(Spec(host.shape, host.dtype))
        self._credit.spend(uploads.upload(self._tenancy, command, host, array._spec, progress))
        return array

    def copy_from(self, source: Array) -> Array:
        """Queues a copy of an array on any executor.

        Within one client it stays on the server. From another, it passes through this process.
        """
        check_type(source, Array, "copy_from")
        return copies.copy(self, source)

    @waits
    async def download(
        self,
        array: Array,
        *,
        out: NDArray[Any] | None = None,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> NDArray[Any]:
        """Waits for `array` alone, and returns its values in `out` or in a new NumPy array."""
        check_type(array, Array, "download")
        array._handle_on(self._tenancy)
        try:
            if timeout is None:
                return await array._download(out, progress)
            with deadline.timeout(timeout):
                return await array._download(out, progress)
        finally:
            del array  # A cancelled call's traceback can outlive it by long.

    # Order

    def record(self) -> Event[Mode]:
        """Returns an event that is reached once the work queued so far is done."""
        event: Event[Mode] = Event(self._tenancy, self._session.new_handle())
        self._add(Command(stream=self._live_handle(), record=event._handle))
        return event

    def wait(self, other: "Event[Mode] | Stream[Mode]") -> None:
        """Holds later work, not the caller, until an event or a stream's present work is done."""
        check_type(other, (Event, Stream), "wait")
        if other is self:
            raise InvalidArgument("a stream cannot wait for itself", "BAD_COMMAND")
        self._add(Command(stream=self._live_handle(), wait=other._handle_on(self._tenancy)))

    @waits
    async def sync(self, timeout: float | None = None) -> None:
        """Waits for the work queued so far, and raises the stream's first error."""
        await self._sync(timeout)

    @waits
    async def drain(self) -> None:
        """Waits until the stream may queue more. The blocking client does so by itself."""
        await self._credit.drain()

    def cancel(self) -> None:
        """Fails the stream with `Cancelled`, and skips its queued work. A running op finishes."""
        handle, errors = self._live_handle(), self._queue.stream_errors
        errors[handle] = errors.get(handle) or Cancelled("the stream was cancelled").to_proto()
        self._queue.add(Command(stream=handle, cancel=Cancel()))

    def close(self) -> None:
        """Ends the stream and its loans, or returns a sub-stream. Queued work still runs."""
        if self._handle and self._lender is not None and self._queue.failure is None:
            self._lender.return_sub_stream(self)
        elif self._handle:
            self._queue.free(self._forget())

    # Sub-streams

    @waits
    async def create_sub_stream(self) -> "Stream[Mode]":
        """Borrows a stream of the same priority from this one's pool. It is drained and healthy."""
        return await self._borrow()

    def return_sub_stream(self, sub_stream: "Stream[Mode]") -> None:
        """Ends the loan. It neither waits for the sub-stream's work, nor joins it to this one."""
        check_type(sub_stream, Stream, "return_sub_stream")
        if sub_stream._lender is not self:
            raise InvalidArgument(f"{sub_stream!r} was not lent by {self!r}", "NOT_A_LOAN")
        self._queue.add(
            Command(stream=self._live_handle(), return_sub_stream=sub_stream._live_handle())
        )
        sub_stream._forget()

    @overload
    def sub_stream(
        self: "Stream[Blocking]", *, timeout: float | None = None
    ) -> "Stream[Blocking]": ...
    @overload
    def sub_stream(
        self: "Stream[Async]", *, timeout: float | None = None
    ) -> "Opening[Stream[Async]]": ...
    def sub_stream(self, *, timeout: float | None = None) -> Any:
        """Borrows a sub-stream for a `with` or `async with` block."""
        if self._session.transport.blocks:
            return self._session.drive(self._borrow(timeout))
        return Opening(lambda: self._borrow(timeout))

    async def _borrow(self, timeout: float | None = None) -> "Stream[Mode]":
        lender = self._live_handle()
        loan = Stream(self._tenancy, self._parent, "", self._priority, self)
        request = stream_pb2.CreateSubStreamRequest(
            scope=self._tenancy.scope(after_frees=True), stream=lender, sub_stream=loan._handle
        )
        with deadline.timeout(timeout):
            response = await self._tenancy.call(
                self._session.stubs.streams.CreateSubStream, request
            )
        loan._id, loan._name = response.sub_stream.id, response.sub_stream.name
        self._loans.add(loan)
        return loan

    async def _platform_handle(self) -> int:
        request = stream_pb2.GetStreamRequest(
            scope=self._tenancy.scope(), stream=self._live_handle()
        )
        response = await self._tenancy.call(self._session.stubs.streams.GetStream, request)
        return response.stream.platform_handle

    def _forget(self) -> int:
        """Marks this stream and its loans as ended, and returns the handle that it had."""
        handle, ending = self._handle, [self]
        while ending:
            stream = ending.pop()
            stream._last_error = self._queue.stream_errors.pop(stream._handle, stream._last_error)
            stream._handle = 0
            ending.extend(stream._loans)
        return handle

    def _enter(self) -> None:
        current.enter(self)

    async def _leave(self, *, cleanly: bool) -> None:
        current.leave(self)
        is_abandoned = True
        try:
            if cleanly and self._handle and self._lender is None:
                await self._sync(None)
            is_abandoned = not cleanly
        finally:
            # A model may never end, and once its stream is closed, nothing could stop it.
            if is_abandoned and self._has_model and self._handle and self._queue.failure is None:
                self.cancel()
            self.close()

    async def _sync(self, timeout: float | None) -> None:
        await self._session.answer(self._queue.sync(self._live_handle()), timeout)

    def _declare(self, spec: Spec) -> tuple[Array, Command]:
        stream = self._live_handle()
        array = Array(self._tenancy, self._session.new_handle(), spec)
        return array, Command(
            stream=stream, upload=Upload(array=array._handle, spec=spec.to_proto())
        )

    def _add(self, command: Command) -> None:
        self._queue.add(command)
        self._credit.spend(limits.COMMAND_WEIGHT)


def priority_number(priority: Priority) -> int:
    """As in CUDA, a lower number runs sooner."""
    number = _NAMED_PRIORITIES.get(priority) if isinstance(priority, str) else priority
    if not isinstance(number, int | np.integer) or not -(2**31) <= number < 2**31:
        raise InvalidArgument(
            f"a priority is 'lowest', 'default', 'highest' or a 32-bit integer, not {priority!r}",
            "BAD_PRIORITY",
        )
    return int(number)
