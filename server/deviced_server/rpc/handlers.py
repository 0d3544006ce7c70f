"""Makes gRPC handlers from a servicer. This is the one place where errors become statuses.

A servicer has one coroutine per RPC, which takes the request, or an iterator of requests. One with
streamed responses also takes the function that sends them.
"""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument, Unauthenticated
from deviced.common.status import to_status
from deviced_server.core.identity import Identity, caller
from deviced_server.rpc.roles import role_for

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Send = Callable[[T], Awaitable[None]]
Context = grpc.aio.ServicerContext[Any, Any]
Identify = Callable[[Context], Identity]
Observe = Callable[[str, grpc.StatusCode, float], None]  # A method, its outcome and its seconds.

current_call: contextvars.ContextVar[Context] = contextvars.ContextVar("current_call")

# What the server holds of an upload that it is not reading, HTTP/2's window included. An Attach
# call stalls only on a full backlog, which quotas bound already.
_UPLOAD_WEIGHT = 16 * limits.MIB
_HANDLER_KINDS = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def service_handler(
    service: ServiceDescriptor, servicer: object, identify: Identify, observe: Observe
) -> grpc.GenericRpcHandler:
    handlers = {
        each.name: _handler(each, getattr(servicer, each.name), identify, observe)
        for each in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


async def first_of(requests: AsyncIterator[T]) -> T:
    async for request in requests:
        return request
    raise InvalidArgument("the call ended before its first message", "MALFORMED_MESSAGE")


def _handler(
    method: MethodDescriptor,
    implementation: Callable[..., Awaitable[Message | None]],
    identify: Identify,
    observe: Observe,
) -> "grpc.RpcMethodHandler[Any, Any]":
    name, request_type, role = (
        method.name,
        GetMessageClass(method.input_type),
        role_for(method.name),
    )
    streams_requests, streams_responses = method.client_streaming, method.server_streaming
    inflow = 0 if streams_responses else _UPLOAD_WEIGHT

    def call(received: Any, context: Context) -> Awaitable[Message | None]:
        request = (
            Requests(context, request_type) if streams_requests else parse(request_type, received)
        )
        return (
            implementation(request, context.write) if streams_responses else implementation(request)
        )

    async def handle(received: Any, context: Context) -> Message | None:
        current_call.set(context)
        started, code, task = time.monotonic(), grpc.StatusCode.CANCELLED, asyncio.current_task()
        assert task is not None
        try:
            caller.set(identity := identify(context))
            identity.need(role, name)
            identity.admit(task)
            try:
                # A request is held twice: as it came, and parsed.
                with identity.buffering(inflow if streams_requests else 2 * len(received)):
                    response = await call(received, context)
            except asyncio.CancelledError:
                if not identity.is_revoked:
                    raise
                task.uncancel()
                raise Unauthenticated("the token was revoked") from None
            finally:
                identity.calls.remove(task)
            code = grpc.StatusCode.OK
            return response
        except Error as error:
            code, status = error.code, to_status(error)
        finally:
            observe(name, code, time.monotonic() - started)
        # Outside the except block, whose traceback would keep the call's arrays alive.
        return await context.abort(*status)

    kind = _HANDLER_KINDS[streams_requests, streams_responses]
    return kind(handle, response_serializer=encode)


def parse(kind: type[M], data: bytes) -> M:
    """Not left to gRPC, which would answer UNKNOWN to bytes that are no request."""
    try:
        return kind.FromString(data)
    except DecodeError as cause:
        raise InvalidArgument(f"the request is malformed: {cause}", "MALFORMED_MESSAGE") from None


def encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


class Requests(AsyncIterator[M]):
    def __init__(self, context: Context, kind: type[M]) -> None:
        self._context = context
        self._kind = kind

    async def __anext__(self) -> M:
        if (data := await self.next_encoded()) is None:
            raise StopAsyncIteration
        return parse(self._kind, data)

    async def next_encoded(self) -> bytes | None:
        data = await self._context.read()
        return None if data is grpc.aio.EOF else cast(bytes, data)
