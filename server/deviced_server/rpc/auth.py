"""Finds out who is calling. It denies by default, before a request's body is parsed."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from deviced.common.errors import Unauthenticated
from deviced.common.status import to_status
from deviced_server.core.identities import Identities
from deviced_server.core.identity import Identity
from deviced_server.rpc.handlers import Context, Observe

_OPEN_TO_ALL = "/grpc.health.v1.Health/"


class Guard(grpc.aio.ServerInterceptor):
    """For a listener that takes tokens. A caller without one is `anonymous`, or else refused."""

    def __init__(
        self, identities: Identities, anonymous: Identity | None, observe: Observe
    ) -> None:
        self._identities = identities
        self._anonymous = anonymous
        self._observe = observe

    def identify(self, metadata: Any) -> Identity:
        scheme, _, token = str(dict(metadata).get("authorization", "")).partition(" ")
        if scheme.lower() == "bearer":
            return self._identities.prove(token)
        if self._anonymous is None:
            raise Unauthenticated(
                "this address needs a token: set DEVICED_TOKEN, or send 'authorization: Bearer ...'"
            )
        return self._anonymous

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Any]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(_OPEN_TO_ALL):
                self.identify(handler_call_details.invocation_metadata)
        except Unauthenticated as error:
            self._observe("", error.code, 0)
            return _refusal(error)
        return await continuation(handler_call_details)


def _refusal(error: Unauthenticated) -> "grpc.RpcMethodHandler[Any, Any]":
    status = to_status(error)

    async def refuse(_: object, context: Context) -> None:
        await context.abort(*status)

    # This shape fits every method, and starts without waiting for a request.
    return grpc.stream_stream_rpc_method_handler(refuse)
