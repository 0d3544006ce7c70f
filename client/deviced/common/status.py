"""How an error travels as a gRPC status with a google.rpc.ErrorInfo."""

import grpc
from google.rpc import error_details_pb2, status_pb2

from deviced.common.errors import Error
from deviced.v1 import error_pb2

_DOMAIN = "deviced"
_DETAILS_KEY = "grpc-status-details-bin"
_REASON_KEY = "deviced-reason"  # For clients that have protos/ alone, and not google/rpc.


def to_status(error: Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str | bytes], ...]]:
    """Returns the code, details and trailing metadata with which to abort a call."""
    wire = error.to_proto()
    status = status_pb2.Status(code=wire.code, message=wire.message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=wire.reason, domain=_DOMAIN, metadata=wire.metadata)
    )
    trailers = (_DETAILS_KEY, status.SerializeToString()), (_REASON_KEY, wire.reason)
    return error.code, wire.message, trailers


def from_status(failure: grpc.RpcError) -> Error:
    """Returns the error behind a failed call. One raised by gRPC itself has only a code."""
    info = error_details_pb2.ErrorInfo(reason=failure.code().name)
    for key, value in failure.trailing_metadata() or ():  # type: ignore[misc]
        if key == _DETAILS_KEY:  # type: ignore[has-type]
            status_pb2.Status.FromString(value).details[0].Unpack(info)  # type: ignore[has-type]
    return Error.from_proto(
        error_pb2.Error(
            code=failure.code().value[0],
            reason=info.reason,
            message=failure.details() or "",
            metadata=info.metadata,
        )
    )
