"""Loads a model, and lines a call's inputs up with it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from deviced.common.errors import Error, InvalidArgument
from deviced.common.model import OnnxModel
from deviced.common.signature import TensorInfo
from deviced.common.values import NUMBERS
from deviced.v1.model_pb2 import UploadModelRequest
from deviced.v1.primitive_pb2 import GetOrCreatePrimitiveRequest, GetOrCreatePrimitiveResponse

if TYPE_CHECKING:
    from deviced.objects.executor import Executor


async def upload(
    executor: "Executor[Any]", request: GetOrCreatePrimitiveRequest, model: OnnxModel
) -> GetOrCreatePrimitiveResponse:
    complaints: list[Error] = []

    def requests() -> Iterator[UploadModelRequest]:
        yield UploadModelRequest(request=request)
        try:
            yield from (UploadModelRequest(data=each) for each in model.chunks())
        except Error as complaint:  # gRPC would swallow it.
            complaints.append(complaint)

    try:
        uploaded = await executor._call(
            executor._session.transport.bulk.models.UploadModel, requests()
        )
    except InvalidArgument as refusal:
        raise (*complaints, refusal)[0] from None
    response: GetOrCreatePrimitiveResponse = uploaded.response
    return response


def inputs_in_order(
    wanted: dict[str, TensorInfo], operands: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Any]:
    """Takes a mapping or keywords, or for a model of one input, just that."""
    match operands:
        case [Mapping() as given]:
            keywords = {**given, **keywords}
        case [only] if len(wanted) == 1 and not keywords:
            keywords = dict.fromkeys(wanted, only)
    if keywords.keys() != wanted.keys() or len(operands) > 1:
        expected = ", ".join(f"{name}: {info}" for name, info in wanted.items())
        message = f"the model takes a dict of {{{expected}}}, and is given {list(keywords)}"
        raise InvalidArgument(message, "OPERAND_MISMATCH")
    return [_typed(keywords[name], info) for name, info in wanted.items()]


def _typed(value: Any, info: TensorInfo) -> Any:
    """Python's numbers have no precision of their own, so they take the model's, if they fit."""
    if not isinstance(value, (*NUMBERS, list, tuple)) or isinstance(value, np.generic):
        return value
    try:
        kind = np.asarray(value).dtype.kind
        return np.asarray(value, info.dtype if kind != "f" or info.dtype.kind == "f" else None)
    except (ValueError, OverflowError) as cause:
        raise InvalidArgument(f"an input is no {info}: {cause}", "OPERAND_MISMATCH") from None
