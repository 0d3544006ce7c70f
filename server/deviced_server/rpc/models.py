"""ModelService."""

import contextlib
from collections.abc import AsyncIterator

from deviced.common import chunks, limits
from deviced.common.errors import InvalidArgument
from deviced.common.model import OnnxModel
from deviced.v1 import model_pb2 as pb
from deviced.v1.lease_pb2 import CreateLeaseRequest
from deviced.v1.primitive_pb2 import Primitive as PrimitiveInfo
from deviced.v1.queue_pb2 import Batch, NewStream
from deviced_server.core import models, transfers
from deviced_server.core.identity import caller
from deviced_server.core.primitive_cache import Primitive
from deviced_server.core.runtime import Runtime
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.frames import CONFIRMED_BATCH
from deviced_server.executor.replies import PendingReply
from deviced_server.rpc.handlers import Requests, current_call, first_of
from deviced_server.rpc.primitives import PrimitiveService

_STREAM = 1


class ModelService:
    def __init__(self, runtime: Runtime, primitives: PrimitiveService) -> None:
        self._runtime = runtime
        self._primitives = primitives

    async def UploadModel(
        self, requests: Requests[pb.UploadModelRequest]
    ) -> pb.UploadModelResponse:
        first = await first_of(requests)
        model = OnnxModel.from_proto(first.request.primitive_descriptor.model)

        async def data() -> AsyncIterator[bytes]:
            yield first.data
            async for each in requests:
                yield each.data

        place = await self._primitives.place_of(first.request.scope)
        loaded = await models.load(self._runtime.primitives, place, model, data())
        return pb.UploadModelResponse(
            response=self._primitives.respond(first.request, place, *loaded)
        )

    async def Run(self, request: pb.RunRequest) -> pb.RunResponse:
        executor = await self._runtime.get_or_create_executor(request.device)
        containers, container = executor.readable(caller.get(), request.container)
        model = containers.get(container, request.name)
        if not isinstance(model, Primitive) or not model.is_model:
            raise InvalidArgument(f"{request.name!r} is not a model", "NOT_A_MODEL")
        batch, outputs = _batch_for(model.info, request)
        wanted = CreateLeaseRequest(name=f"Run {request.name}"[:200])
        lease = self._runtime.leases.create(caller.get(), wanted, current_call.get().peer())
        try:
            async with lease.call():
                tenancy = lease.tenancy(executor)
                encoded = batch.SerializeToString()
                tenancy.send_batch(
                    encoded, [model.pin.number], CONFIRMED_BATCH, accepted := PendingReply()
                )
                await accepted
                return await _collect(tenancy, outputs)
        finally:
            lease.end("its one call has ended")


def _batch_for(model: PrimitiveInfo, request: pb.RunRequest) -> tuple[Batch, dict[str, int]]:
    """Also returns the handles of the outputs that are wanted."""
    inputs, outputs = ([each.name for each in x] for x in (model.model_inputs, model.model_outputs))
    if set(request.inputs) != set(inputs) or not set(request.outputs) <= set(outputs):
        given = f"{sorted(request.inputs)} for {list(request.outputs) or 'all'}"
        message = f"the model takes {inputs} for {outputs}, and is given {given}"
        raise InvalidArgument(message, "OPERAND_MISMATCH")
    batch = Batch()
    batch.commands.add(stream=_STREAM, create=NewStream())
    handles = range(_STREAM + 1, _STREAM + 1 + len(inputs) + len(outputs))
    for name, handle in zip(inputs, handles, strict=False):
        upload, tensor = batch.commands.add(stream=_STREAM).upload, request.inputs[name]
        upload.array, upload.data = handle, tensor.data
        upload.spec.CopyFrom(tensor.spec)
    run = batch.commands.add(stream=_STREAM).run
    run.inputs.extend(handles[: len(inputs)])
    run.outputs.extend(handles[len(inputs) :])
    made = dict(zip(outputs, run.outputs, strict=True))
    return batch, {name: made[name] for name in request.outputs or outputs}


async def _collect(tenancy: Tenancy, outputs: dict[str, int]) -> pb.RunResponse:
    response, total = pb.RunResponse(), 0
    for name, handle in outputs.items():
        with contextlib.closing(transfers.Reader(tenancy, handle)) as reader:
            total += await reader.size_bytes()
            limits.check_count("bytes of outputs for one call", total, limits.MAX_RUN_OUTPUT_BYTES)
            caller.get().check_buffers(2 * total)
            parts = [chunks.DOWNLOAD.unwrap(each) or b"" async for each in reader.chunks()]
            response.outputs[name].spec.CopyFrom(await reader.spec())
            response.outputs[name].data = b"".join(parts)
    return response
