"""The identities that a server knows by their tokens."""

from typing import Literal

from deviced.common.errors import InvalidArgument
from deviced.common.limits import check_name
from deviced.objects.mode import Healing, Mode, waits
from deviced.objects.records import Identity, identity_record
from deviced.v1 import identity_pb2 as pb

Role = Literal["view", "run", "code", "admin"]


class Tokens(Healing[Mode]):
    """For admins. Quotas are keywords, named as in `Identity.quotas`."""

    @waits
    async def create(self, /, name: str, role: Role = "run", **quotas: int) -> str:
        """Makes an identity, and returns its token, which cannot be had again."""
        check_name("a token's name", name)
        if (spelt := f"ROLE_{role}".upper()) not in pb.Role.keys():  # noqa: SIM118
            raise InvalidArgument(f"a role is view, run, code or admin, not {role!r}", "BAD_ROLE")
        wanted = pb.Identity(name=name, role=pb.Role.Value(spelt), quotas=_quotas(quotas))
        request = pb.CreateTokenRequest(identity=wanted)
        return (await self._connection.call(self._stubs.identities.CreateToken, request)).token

    @waits
    async def list(self) -> list[Identity]:
        """Lists the identities that have tokens."""
        request = pb.ListTokensRequest()
        response = await self._connection.call(self._stubs.identities.ListTokens, request)
        return [identity_record(each) for each in response.identities]

    @waits
    async def set_quotas(self, /, name: str, **quotas: int) -> None:
        """Changes the quotas that are given, at once."""
        check_name("a token's name", name)
        request = pb.SetQuotasRequest(name=name, quotas=_quotas(quotas))
        await self._connection.call(self._stubs.identities.SetQuotas, request)

    @waits
    async def revoke(self, name: str) -> None:
        """Ends the identity, with its clients, containers, primitives and sandboxes."""
        check_name("a token's name", name)
        request = pb.RevokeTokenRequest(name=name)
        await self._connection.call(self._stubs.identities.RevokeToken, request)


def _quotas(given: dict[str, int]) -> pb.Quotas:
    try:
        if not all(given.values()):
            raise ValueError("none can be 0; to lift one, make it large")
        return pb.Quotas(**given)
    except (TypeError, ValueError) as cause:
        names = ", ".join(pb.Quotas.DESCRIPTOR.fields_by_name)
        raise InvalidArgument(
            f"the quotas are the integers {names}: {cause}", "BAD_QUOTA"
        ) from None
