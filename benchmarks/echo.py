"""The floor: a bare grpc.aio server that returns each message as it came."""

import asyncio
import sys

import grpc

UNARY = "/Echo/Unary"
BIDIRECTIONAL = "/Echo/Bidirectional"


async def unary(request: bytes, context: object) -> bytes:
    return request


async def bidirectional(requests: object, context: grpc.aio.ServicerContext) -> None:
    while (request := await context.read()) is not grpc.aio.EOF:
        await context.write(request)


async def serve(address: str) -> None:
    server = grpc.aio.server()
    handlers = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Bidirectional": grpc.stream_stream_rpc_method_handler(bidirectional),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", handlers)])
    port = server.add_insecure_port(address)
    await server.start()
    print(address if address.startswith("unix:") else f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the benchmark ends.
    await server.stop(1)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
