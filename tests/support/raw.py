"""Speaks the protocol through the generated stubs, with none of the client's checks."""

import asyncio
import contextlib

import grpc
import numpy as np
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2

import deviced.session.endpoint  # noqa: F401  Loads every service.
from deviced.session.asyncio_transport import with_servers_status
from deviced.v1 import array_pb2

_NOUNS = """
    Array Container Device Event Executor Fusion Identity Lease Model Primitive Queue Server Stream
"""
SERVICES = [
    descriptor_pool.Default().FindServiceByName(f"deviced.v1.{noun}Service")
    for noun in _NOUNS.split()
]
METHODS = {method.name: method for service in SERVICES for method in service.methods}


def multicallable(channel, name, encoded=False):
    method = METHODS[name]
    sides = ("stream" if s else "unary" for s in (method.client_streaming, method.server_streaming))
    return getattr(channel, "_".join(sides))(
        f"/{method.containing_service.full_name}/{name}",
        None if encoded else GetMessageClass(method.input_type).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )


def request(name, /, **fields):
    return GetMessageClass(METHODS[name].input_type)(**fields)


def spec(*shape, dtype="float32"):
    return {"shape": shape, "dtype": array_pb2.DataType.Value(f"DATA_TYPE_{dtype.upper()}")}


def op(name, *operands, **attributes):
    operands = [each if "scalar" in each else {"array": each} for each in operands]
    return {"op": {"name": name, "operands": operands, "attributes": attributes}}


def upload(stream, handle, values):
    values = np.asarray(values, np.float32)
    data = {"array": handle, "spec": spec(*values.shape), "data": values.tobytes()}
    return {"stream": stream, "upload": data}


def declare(stream, handle, *shape):
    return {"stream": stream, "upload": {"array": handle, "spec": spec(*shape), "chunked": True}}


def error_info(failure):
    status = status_pb2.Status.FromString(
        dict(tuple(failure.trailing_metadata()))["grpc-status-details-bin"]
    )
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert (status.code, status.message) == (failure.code().value[0], failure.details())
    return info


class Raw:
    """A lease on CPU:0, with one stream under handle 1."""

    @classmethod
    async def open(cls, channel, token=None, **lease):
        self = cls()
        self.channel = channel
        self.metadata = token and [("authorization", f"Bearer {token}")]
        self.executor_id = (await self.call("GetOrCreateExecutor", device="cpu:0")).executor.id
        self.lease_id = (await self.call("CreateLease", **lease)).lease_id
        self.scope = {"lease_id": self.lease_id, "executor_id": self.executor_id}
        await self.scoped("CreateStream", stream=1)
        return self

    async def close(self):
        with contextlib.suppress(grpc.RpcError):
            await self.call("CloseLease", lease_id=self.lease_id)

    def call(self, method, /, **fields):
        return self.start(method, request(method, **fields))

    def start(self, method, requests=None):
        return multicallable(self.channel, method)(requests, metadata=self.metadata)

    def scoped(self, method, /, **fields):
        return self.call(method, scope=self.scope, **fields)

    def enqueue(self, *commands, descriptors=(), **batch):
        batch = {
            "executor_id": self.executor_id,
            "commands": commands,
            "primitives": [{"primitive_descriptor": each} for each in descriptors],
        } | batch
        return self.call("Enqueue", lease_id=self.lease_id, batch=batch)

    async def read(self, handle):
        answer = (await self.enqueue(query={"read": {"array": handle}})).answer
        return np.frombuffer(answer.data, np.float32).reshape(answer.spec.shape)

    def send_chunks(self, handle, *chunks):
        first = request("Upload", scope=self.scope, array=handle)
        rest = [request("Upload", data=each) for each in chunks]
        return self.send_all("Upload", first, *rest)

    def send_all(self, method, *requests):
        return asyncio.create_task(with_servers_status(self.start(method, iter(requests))))

    async def attach(self):
        call = self.start("Attach")
        await call.write(request("Attach", lease_id=self.lease_id))
        assert not (await call.read()).notices
        return call
