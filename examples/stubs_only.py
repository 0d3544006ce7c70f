"""A matrix product on a sub-stream, with the generated stubs alone, as any language could do it.

python examples/stubs_only.py unix:PATH
"""

import struct
import sys

import grpc

from deviced.v1 import (
    array_pb2,
    device_pb2,
    device_pb2_grpc,
    executor_pb2,
    executor_pb2_grpc,
    lease_pb2,
    lease_pb2_grpc,
    queue_pb2,
    queue_pb2_grpc,
    stream_pb2,
    stream_pb2_grpc,
)

# The client chooses its handles: any numbers but 0.
STREAM, SUB_STREAM, MATRIX, PRODUCT = 1, 2, 3, 4


def square_a_matrix(executor_id: int) -> queue_pb2.Batch:
    spec = array_pb2.ArraySpec(shape=[2, 2], dtype=array_pb2.DATA_TYPE_FLOAT32)
    batch = queue_pb2.Batch(executor_id=executor_id)
    matmul = batch.primitives.add().primitive_descriptor.op
    matmul.name = "matmul"
    matmul.operands.add(array=spec)
    matmul.operands.add(array=spec)

    upload = queue_pb2.Upload(array=MATRIX, spec=spec, data=struct.pack("<4f", 1, 2, 3, 4))
    batch.commands.add(stream=SUB_STREAM, upload=upload)
    run = queue_pb2.Run(primitive=0, inputs=[MATRIX, MATRIX], outputs=[PRODUCT])
    batch.commands.add(stream=SUB_STREAM, run=run)
    batch.query.read.array = PRODUCT
    return batch


def main(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        devices = device_pb2_grpc.DeviceServiceStub(channel)
        executors = executor_pb2_grpc.ExecutorServiceStub(channel)
        leases = lease_pb2_grpc.LeaseServiceStub(channel)
        streams = stream_pb2_grpc.StreamServiceStub(channel)
        queue = queue_pb2_grpc.QueueServiceStub(channel)

        device = devices.LookupDevice(device_pb2.LookupDeviceRequest(name="cpu:0")).device
        opening = executor_pb2.GetOrCreateExecutorRequest(device=device.name)
        executor = executors.GetOrCreateExecutor(opening).executor
        lease_id = leases.CreateLease(lease_pb2.CreateLeaseRequest(name="stubs_only")).lease_id
        scope = lease_pb2.Scope(lease_id=lease_id, executor_id=executor.id)

        streams.CreateStream(stream_pb2.CreateStreamRequest(scope=scope, stream=STREAM))
        loan = {"scope": scope, "stream": STREAM, "sub_stream": SUB_STREAM}
        streams.CreateSubStream(stream_pb2.CreateSubStreamRequest(**loan))
        work = queue_pb2.EnqueueRequest(lease_id=lease_id, batch=square_a_matrix(executor.id))
        answer = queue.Enqueue(work).answer
        streams.ReturnSubStream(stream_pb2.ReturnSubStreamRequest(**loan))
        leases.CloseLease(lease_pb2.CloseLeaseRequest(lease_id=lease_id))

    print(device.name, list(answer.spec.shape), struct.unpack("<4f", answer.data))


if __name__ == "__main__":
    main(sys.argv[1])
