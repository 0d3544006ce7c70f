"""The errors that deviced raises. One raised on the server reaches the client as the same type."""

from typing import ClassVar

from grpc import StatusCode

from deviced.v1 import error_pb2

# A status travels in HTTP/2 headers, which gRPC caps at 8 KiB, and it may quote a client's text.
_MAX_MESSAGE_BYTES = 1200


class Error(Exception):
    """Programs read the type, `code`, `reason` and `metadata`; the message is for people."""

    code: ClassVar[StatusCode] = StatusCode.INTERNAL
    default_reason: ClassVar[str | None] = None

    def __init__(self, message: str, reason: str | None = None, /, **metadata: object) -> None:
        super().__init__(message)
        self.reason: str = reason or self.default_reason or self.code.name
        self.metadata = {key: str(value) for key, value in metadata.items()}

    def to_proto(self) -> error_pb2.Error:
        encoded = str(self).encode(errors="backslashreplace")
        if len(encoded) > _MAX_MESSAGE_BYTES:
            half = _MAX_MESSAGE_BYTES // 2
            encoded = encoded[:half] + b" ... " + encoded[-half:]
        return error_pb2.Error(
            code=self.code.value[0],
            reason=self.reason,
            message=encoded.decode(errors="ignore"),
            metadata=self.metadata,
        )

    @staticmethod
    def from_proto(error: error_pb2.Error) -> "Error":
        kind = _BY_REASON.get(error.reason) or _BY_CODE.get(error.code, Error)
        return kind(error.message, error.reason, **error.metadata)


class InvalidArgument(Error):
    """The request is wrong whatever state the server is in."""

    code = StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    """The name or handle is well formed, and stands for nothing."""

    code = StatusCode.NOT_FOUND


class AlreadyExists(Error):
    """The name or handle is taken."""

    code = StatusCode.ALREADY_EXISTS


class FailedPrecondition(Error):
    """The request does not fit the present state, as with a stream that has been closed."""

    code = StatusCode.FAILED_PRECONDITION


class ResourceExhausted(Error):
    """Memory ran out, or a limit was reached."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Cancelled(Error):
    """The stream was cancelled before it reached this work."""

    code = StatusCode.CANCELLED


class DeadlineExceeded(Error, TimeoutError):
    """A wait ran out of time. The work goes on."""

    code = StatusCode.DEADLINE_EXCEEDED


class Unauthenticated(Error):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDenied(Error):
    """The caller may not do this."""

    code = StatusCode.PERMISSION_DENIED


class Unimplemented(Error, TypeError):
    """NumPy can do this, and an Array, a traced value or this device cannot."""

    code = StatusCode.UNIMPLEMENTED


class Unavailable(Error):
    """The server or the device cannot be reached now."""

    code = StatusCode.UNAVAILABLE


class StateLost(Error):
    """Streams, events and arrays are gone, through no fault of the call."""

    code = StatusCode.ABORTED


class DeviceLost(StateLost):
    """The executor has ended. The next use of its Executor object opens a new one."""

    default_reason = "DEVICE_LOST"


class LeaseExpired(StateLost):
    """The server no longer holds this client's handles. Unless evicted, the client goes on."""

    default_reason = "LEASE_EXPIRED"


_BY_CODE = {kind.code.value[0]: kind for kind in Error.__subclasses__()}
_BY_REASON = {kind.default_reason: kind for kind in StateLost.__subclasses__()}
