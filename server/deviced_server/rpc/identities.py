"""IdentityService."""

from deviced.v1 import identity_pb2 as pb
from deviced_server.core.identities import Identities
from deviced_server.core.identity import caller


class IdentityService:
    def __init__(self, identities: Identities) -> None:
        self._identities = identities

    async def GetIdentity(self, request: pb.GetIdentityRequest) -> pb.GetIdentityResponse:
        return pb.GetIdentityResponse(identity=caller.get().info)

    async def CreateToken(self, request: pb.CreateTokenRequest) -> pb.CreateTokenResponse:
        request.DiscardUnknownFields()
        return pb.CreateTokenResponse(token=self._identities.create(request.identity))

    async def ListTokens(self, request: pb.ListTokensRequest) -> pb.ListTokensResponse:
        return pb.ListTokensResponse(identities=(x.info for x in self._identities.with_tokens()))

    async def SetQuotas(self, request: pb.SetQuotasRequest) -> pb.SetQuotasResponse:
        self._identities.set_quotas(request.name, request.quotas)
        return pb.SetQuotasResponse()

    async def RevokeToken(self, request: pb.RevokeTokenRequest) -> pb.RevokeTokenResponse:
        self._identities.revoke(request.name)
        return pb.RevokeTokenResponse()
