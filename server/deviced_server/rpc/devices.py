"""DeviceService."""

from deviced.v1 import device_pb2 as pb
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Send


class DeviceService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._devices = runtime.devices

    async def ListDevices(self, request: pb.ListDevicesRequest) -> pb.ListDevicesResponse:
        return pb.ListDevicesResponse(devices=self._devices.list_devices(request.pattern))

    async def LookupDevice(self, request: pb.LookupDeviceRequest) -> pb.LookupDeviceResponse:
        return pb.LookupDeviceResponse(device=self._devices.lookup(request.name))

    async def NumDeviceType(self, request: pb.NumDeviceTypeRequest) -> pb.NumDeviceTypeResponse:
        return pb.NumDeviceTypeResponse(count=self._devices.count(request.device_type))

    async def DebugString(self, request: pb.DebugStringRequest) -> pb.DebugStringResponse:
        return pb.DebugStringResponse(text=self._devices.debug_string())

    async def DeviceMappingString(
        self, request: pb.DeviceMappingStringRequest
    ) -> pb.DeviceMappingStringResponse:
        return pb.DeviceMappingStringResponse(text=self._devices.mapping_string())

    async def GetDeviceState(self, request: pb.GetDeviceStateRequest) -> pb.GetDeviceStateResponse:
        state = await self._runtime.device_state(self._devices.lookup(request.name))
        return pb.GetDeviceStateResponse(state=state)

    async def WatchDevices(
        self, request: pb.WatchDevicesRequest, send: Send[pb.WatchDevicesResponse]
    ) -> None:
        async for device in self._devices.watch(request.pattern):
            await send(pb.WatchDevicesResponse(device=device))

    async def Diagnose(self, request: pb.DiagnoseRequest) -> pb.DiagnoseResponse:
        return pb.DiagnoseResponse(findings=self._devices.findings)
