"""Loads a model, and lines a call's inputs up with it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from deviced.common.errors import Error, InvalidArgument
from deviced.common.model import OnnxModel
from deviced.common.signature import TensorInfo
from deviced.common.values import NUMBERS
from deviced.habits.base import holds_device_arrays
from deviced.objects.uploads import as_host_array
from deviced.v1.model_pb2 import UploadModelRequest
from deviced.v1.primitive_pb2 import GetOrCreatePrimitiveRequest, GetOrCreatePrimitiveResponse

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy


async def upload(
    tenancy: "Tenancy", request: GetOrCreatePrimitiveRequest, model: OnnxModel
) -> GetOrCreatePrimitiveResponse:
    complaints: list[Error] = []

    def requests() -> Iterator[UploadModelRequest]:
        yield UploadModelRequest(request=request)
        try:
            yield from (UploadModelRequest(data=each) for each in model.chunks())
        except Error as complaint:  # gRPC would swallow it.
            complaints.append(complaint)

    try:
        uploaded = await tenancy.call(tenancy.session.transport.bulk.models.UploadModel, requests())
    except InvalidArgument as refusal:
        raise (*complaints, refusal)[0] from None
    response: GetOrCreatePrimitiveResponse = uploaded.response
    return response


def inputs_in_order(
    wanted: dict[str, TensorInfo], operands: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Any]:
    """Takes a mapping or keywords, or for a model of one input, just that."""
    match operands:
        case [Mapping() as given] if not given.keys() & keywords.keys():
            keywords, operands = {**given, **keywords}, ()
        case [only] if len(wanted) == 1 and not keywords:
            keywords, operands = dict.fromkeys(wanted, only), ()
    if keywords.keys() != wanted.keys() or operands:
        expected = ", ".join(f"{name}: {info}" for name, info in wanted.items())
        found = [*(f"<a {type(each).__name__}, with no name>" for each in operands), *keywords]
        message = f"the model takes {{{expected}}} by name, and is given {found}"
        raise InvalidArgument(message, "OPERAND_MISMATCH")
    return [_typed(keywords[name], info) for name, info in wanted.items()]


def _typed(value: Any, info: TensorInfo) -> Any:
    """Lists and Python's numbers take the model's type, if it holds them or is a float."""
    is_plain = isinstance(value, (*NUMBERS, list, tuple)) and not isinstance(value, np.generic)
    if not is_plain or holds_device_arrays([value]):
        return value
    given, is_exact = as_host_array(value), info.dtype.kind in "biu"
    if given.size and given.dtype.kind not in ("biu" if is_exact else "biuf"):
        return given
    typed = given.astype(info.dtype)
    if is_exact and (changed := given[typed != given]).size:
        raise InvalidArgument(f"{changed[0]} does not fit an input of {info}", "OPERAND_MISMATCH")
    return typed
