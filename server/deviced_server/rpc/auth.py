"""The guard on TCP listeners. It denies by default, before a request's body is parsed."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from deviced.common.errors import Unauthenticated
from deviced.common.status import to_status
from deviced_server.rpc.handlers import Context

_OPEN_TO_ALL = "/grpc.health.v1.Health/"


class TokenGuard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Any]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        scheme, _, token = str(header).partition(" ")
        if scheme.lower() != "bearer":
            return _refusal(
                "this address needs a token: set DEVICED_TOKEN, or send 'authorization: Bearer ...'"
            )
        if not hmac.compare_digest(token.encode(errors="replace"), self._token):
            return _refusal("the token is wrong")
        return await continuation(handler_call_details)


def _refusal(message: str) -> "grpc.RpcMethodHandler[Any, Any]":
    async def refuse(_: object, context: Context) -> None:
        await context.abort(*to_status(Unauthenticated(message)))

    # This shape fits every method, and starts without waiting for a request.
    return grpc.stream_stream_rpc_method_handler(refuse)
