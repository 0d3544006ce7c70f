"""One lease's use of one executor process. Handles belong to it, and are lost with either."""

import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from deviced.objects.records import device_record
from deviced.session.regions import Regions
from deviced.session.session import Session
from deviced.v1 import executor_pb2, lease_pb2

if TYPE_CHECKING:
    from deviced.objects.stream import Stream

T = TypeVar("T")


class Tenancy:
    def __init__(self, session: Session, info: executor_pb2.Executor) -> None:
        self.id = info.id
        self.info = info
        self.device = device_record(info.device)
        task = session.transport.endpoint.task  # Only a cluster's servers have one.
        self.place = f"{task}/device:{self.device.local_name}" if task else self.device.local_name
        self.session = session
        self.queue = session.outbox.queue(info.id)
        self.default_streams: weakref.WeakValueDictionary[int, Stream[Any]]  # By caller.
        self.default_streams = weakref.WeakValueDictionary()
        self.regions = session.lane and Regions(
            session.lane, session.lease_id, self.queue, session.new_handle
        )

    def __repr__(self) -> str:
        kind = "Sandbox" if self.info.sandbox else "Executor"
        return f"<{kind} {self.id} on {self.place}, pid {self.info.pid}>"

    def is_ready(self) -> bool:
        return self.session.is_ready() and self.queue.failure is None

    def call(self, method: Callable[..., T], request: object) -> Awaitable[T]:
        return self.session.call(method, request, self.queue)

    def scope(self, *, after_frees: bool = False) -> lease_pb2.Scope:
        """Places a call after every command so far, and if asked, after every free too."""
        after = self.session.outbox.flush(frees=after_frees)
        return lease_pb2.Scope(lease_id=self.session.lease_id, executor_id=self.id, after=after)
