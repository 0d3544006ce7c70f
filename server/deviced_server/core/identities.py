"""All identities, and the tokens by which callers prove them."""

import asyncio
import hashlib
import os
import pwd
import re
import secrets
from collections.abc import Callable

from deviced.common import limits
from deviced.common.errors import InvalidArgument, NotFound, Unauthenticated
from deviced.v1 import identity_pb2 as pb
from deviced_server import logs
from deviced_server.core.identity import OWNER, Identity, role_name
from deviced_server.core.token_files import Token, TokenFiles

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_RELOAD_SECONDS = 1.0


class Identities:
    def __init__(self, files: TokenFiles, admin_token: str, defaults: pb.Quotas) -> None:
        self.owner = Identity(pb.Identity(name=OWNER, role=pb.ROLE_ADMIN), key="")
        self.on_revoked: Callable[[Identity], None] = lambda identity: None
        self.on_changed: Callable[[Identity], None] = lambda identity: None
        self._files = files
        self._defaults = defaults
        self._stored: dict[str, Token] = {}  # By name.
        # By a token's hash. That no timing of the lookup can reveal the token is why it is hashed.
        self._by_hash = {_hashed(admin_token): self.owner} if admin_token else {}
        self._tickets: dict[int, str] = {}  # By Unix user.
        self._reload()

    def prove(self, token: str) -> Identity:
        if (identity := self._by_hash.get(_hashed(token))) is None:
            raise Unauthenticated("the token is wrong, or has been revoked")
        return identity

    def of_group(self, group: str) -> Identity:
        return self._made(pb.Identity(name=f"group:{group}", role=pb.ROLE_RUN), f"group:{group}")

    def ticket_for(self, uid: int) -> str:
        """Returns a token for a Unix user whom the kernel has named. It ends with the server."""
        if uid not in self._tickets:
            identity = self.owner
            if uid not in (0, os.geteuid()):
                info = pb.Identity(name=f"unix:{_user_name(uid)}", role=pb.ROLE_RUN)
                identity = self._made(info, f"unix:{uid}")
            self._tickets[uid] = secrets.token_urlsafe(32)
            self._by_hash[_hashed(self._tickets[uid])] = identity
        return self._tickets[uid]

    def with_tokens(self) -> list[Identity]:
        return [self._by_hash[each.sha256] for _, each in sorted(self._stored.items())]

    def create(self, wanted: pb.Identity) -> str:
        if not _NAME.fullmatch(wanted.name) or wanted.name == OWNER:
            raise InvalidArgument(
                f"{wanted.name!r} cannot name a token: use up to 63 lower-case letters, digits "
                f"and '_.-', and not {OWNER!r}",
                "BAD_NAME",
            )
        if not pb.ROLE_VIEW <= wanted.role <= pb.ROLE_ADMIN:
            raise InvalidArgument("a token's role is view, run, code or admin", "BAD_ROLE")
        limits.check_count("tokens", len(self._stored) + 1, limits.MAX_TOKENS)
        token = f"deviced_{secrets.token_urlsafe(32)}"
        self._files.write(Token(_hashed(token), wanted), replace=False)
        self._reload()
        logs.info("token created", identity=wanted.name, role=role_name(wanted.role))
        return token

    def set_quotas(self, name: str, quotas: pb.Quotas) -> None:
        sha256, stored = self._find(name)
        changed = pb.Identity(name=name, role=stored.role, quotas=stored.quotas)
        changed.quotas.MergeFrom(quotas)
        self._files.write(Token(sha256, changed), replace=True)
        self._reload()

    def revoke(self, name: str) -> None:
        self._files.remove(self._find(name).identity.name)
        self._reload()

    async def follow_files(self) -> None:
        """Another server that shares the state directory may change them."""
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            if self._files.version() != self._version:
                self._reload()

    def _find(self, name: str) -> Token:
        self._reload()
        if name not in self._stored:
            raise NotFound(f"there is no token named {name!r}", "UNKNOWN_TOKEN")
        return self._stored[name]

    def _reload(self) -> None:
        version = self._files.version()
        try:
            distinct = {each.sha256: each for each in self._files.read()}  # A file may be a copy.
            stored = {each.identity.name: each for each in distinct.values()}
        except OSError as cause:  # That may pass, so it revokes nobody.
            logs.warning("cannot read the tokens", cause=cause)
            self._version: object = object()
            return
        earlier, self._stored, self._version = self._stored, stored, version
        for name, (sha256, _) in earlier.items():
            if name not in stored or stored[name].sha256 != sha256:
                logs.info("token revoked", identity=name)
                self.on_revoked(self._by_hash.pop(sha256))
        for name, token in stored.items():
            if token != earlier.get(name):
                made = self._made(token.identity, f"{name}:{token.sha256[:16]}")
                if (known := self._by_hash.setdefault(token.sha256, made)) is not made:
                    known.info = made.info
                    self.on_changed(known)

    def _made(self, given: pb.Identity, key: str) -> Identity:
        info = pb.Identity(quotas=None if given.role == pb.ROLE_ADMIN else self._defaults)
        info.MergeFrom(given)
        return Identity(info, key)


def _hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # As in another container.
        return str(uid)
