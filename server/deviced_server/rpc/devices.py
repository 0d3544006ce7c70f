"""DeviceService."""

from deviced.v1 import device_pb2 as pb
from deviced_server.core.device_manager import DeviceManager


class DeviceService:
    def __init__(self, devices: DeviceManager) -> None:
        self._devices = devices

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
