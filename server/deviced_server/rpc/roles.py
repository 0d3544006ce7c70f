"""The least role that each method needs. One that is not listed is for admins."""

from deviced.v1.identity_pb2 import ROLE_ADMIN, ROLE_CODE, ROLE_RUN, ROLE_VIEW, Role

_METHODS = {
    ROLE_VIEW: """
        GetServerInfo GetIdentity
        ListDevices LookupDevice NumDeviceType DebugString DeviceMappingString GetDeviceState
        WatchDevices Diagnose
        GetExecutor ListExecutors GetExecutorStats GetPrimitiveCacheStats
        CreateLease Attach CloseLease ListClients
    """,
    ROLE_RUN: """
        GetOrCreateExecutor Enqueue Upload Download RecordTimeline
        CreateStream GetStream SetStreamName SyncStream CancelStream CloseStream CreateSubStream
        ReturnSubStream GetEvent SyncEvent
        GetOrCreatePrimitive GetPrimitive HasPrimitive ListPrimitives UploadModel Run
        Explain CreateFusionAnalyses GetFusionAnalysis InvalidateFusionAnalysis
        ClearFusionAnalyses GetFusionAnalysesStats
        PutResources GetResource GetResources GetOrCreateResource DeleteResource ListResources
        ListContainers ClearContainers ShareContainer
    """,
    ROLE_CODE: "CloseExecutor",  # Its own sandbox.
}


def role_for(method: str) -> Role.ValueType:
    return next((role for role, names in _METHODS.items() if method in names.split()), ROLE_ADMIN)
