"""StreamService and EventService. Most of their calls are a batch of one command or one query."""

from deviced.v1 import event_pb2, lease_pb2
from deviced.v1 import stream_pb2 as pb
from deviced.v1.queue_pb2 import Batch, Cancel, Command, NewStream, Query
from deviced_server.executor.link_pb2 import Call, Loan
from deviced_server.rpc.forwarder import Forwarder


class StreamService(Forwarder):
    async def CreateStream(self, request: pb.CreateStreamRequest) -> pb.CreateStreamResponse:
        settings = NewStream(name=request.name, priority=request.priority)
        await self._command(request.scope, Command(stream=request.stream, create=settings))
        return pb.CreateStreamResponse()

    async def GetStream(self, request: pb.GetStreamRequest) -> pb.GetStreamResponse:
        stream = await self._describe(request.scope, Call(get_stream=request.stream))
        return pb.GetStreamResponse(stream=stream)

    async def SetStreamName(self, request: pb.SetStreamNameRequest) -> pb.SetStreamNameResponse:
        await self._command(request.scope, Command(stream=request.stream, set_name=request.name))
        return pb.SetStreamNameResponse()

    async def SyncStream(self, request: pb.SyncStreamRequest) -> pb.SyncStreamResponse:
        await self._submit(request.scope, Batch(query=Query(sync=request.stream)))
        return pb.SyncStreamResponse()

    async def CancelStream(self, request: pb.CancelStreamRequest) -> pb.CancelStreamResponse:
        await self._command(request.scope, Command(stream=request.stream, cancel=Cancel()))
        return pb.CancelStreamResponse()

    async def CloseStream(self, request: pb.CloseStreamRequest) -> pb.CloseStreamResponse:
        await self._ask(request.scope, Call(close_stream=request.stream))
        return pb.CloseStreamResponse()

    async def CreateSubStream(
        self, request: pb.CreateSubStreamRequest
    ) -> pb.CreateSubStreamResponse:
        loan = Loan(stream=request.stream, sub_stream=request.sub_stream)
        sub_stream = await self._describe(request.scope, Call(create_sub_stream=loan))
        return pb.CreateSubStreamResponse(sub_stream=sub_stream)

    async def ReturnSubStream(
        self, request: pb.ReturnSubStreamRequest
    ) -> pb.ReturnSubStreamResponse:
        command = Command(stream=request.stream, return_sub_stream=request.sub_stream)
        await self._command(request.scope, command)
        return pb.ReturnSubStreamResponse()

    async def _command(self, scope: lease_pb2.Scope, command: Command) -> None:
        await self._submit(scope, Batch(commands=[command]))

    async def _describe(self, scope: lease_pb2.Scope, call: Call) -> pb.Stream:
        stream = (await self._ask(scope, call)).stream
        stream.executor_id = scope.executor_id
        return stream


class EventService(Forwarder):
    async def GetEvent(self, request: event_pb2.GetEventRequest) -> event_pb2.GetEventResponse:
        return (await self._ask(request.scope, Call(get_event=request.event))).event

    async def SyncEvent(self, request: event_pb2.SyncEventRequest) -> event_pb2.SyncEventResponse:
        reply = await self._submit(request.scope, Batch(query=Query(sync=request.event)))
        return event_pb2.SyncEventResponse(completed_ns=reply.answer.completed_ns)
