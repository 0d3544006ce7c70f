"""The tokens' hashes in the state directory: a file for each, so that servers can share them."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format

from deviced.common.errors import AlreadyExists, FailedPrecondition
from deviced.v1.identity_pb2 import Identity
from deviced_server import logs

_FORMAT = 1


class Token(NamedTuple):
    sha256: str
    identity: Identity  # With only the quotas that it was given.


class TokenFiles:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def version(self) -> object:
        """It changes whenever a file is made, replaced or removed."""
        with contextlib.suppress(OSError):
            return self._directory and self._directory.stat().st_mtime_ns
        return None

    def read(self) -> Iterator[Token]:
        # `glob` would take a folder that cannot be read for an empty one.
        files = self._directory.iterdir() if self._directory and self._directory.exists() else ()
        for file in sorted(each for each in files if each.suffix == ".json"):
            try:
                stored = json.loads(file.read_bytes())
                identity = json_format.ParseDict(stored["identity"], Identity())
                if (stored["format"], identity.name) != (_FORMAT, file.stem):
                    raise ValueError("it has another format or name")
                yield Token(str(stored["sha256"]), identity)
            except (ValueError, KeyError, TypeError, json_format.ParseError) as cause:
                logs.warning("a token's file is ignored", file=file, cause=cause)
            except FileNotFoundError:  # Another server has just revoked it.
                continue

    def write(self, token: Token, *, replace: bool) -> None:
        identity = json_format.MessageToDict(token.identity, preserving_proto_field_name=True)
        text = json.dumps({"format": _FORMAT, "sha256": token.sha256, "identity": identity})
        with (
            self._changing(token.identity.name) as file,
            tempfile.TemporaryDirectory(dir=file.parent) as drafts,
        ):
            with open(draft := Path(drafts, "draft"), "x") as out:
                print(text, file=out, flush=True)
                os.fsync(out.fileno())
            (os.replace if replace else os.link)(draft, file)

    def remove(self, name: str) -> None:
        with self._changing(name) as file:
            file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[Path]:
        try:
            if self._directory is None:
                raise OSError("the server has no state directory")
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            yield self._directory / f"{name}.json"
            directory = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(directory)  # A revoked token must not come back after a power cut.
            finally:
                os.close(directory)
        except FileExistsError:
            raise AlreadyExists(f"there is a token named {name}", "TOKEN_EXISTS") from None
        except OSError as cause:
            raise FailedPrecondition(f"cannot store the token: {cause}", "NO_STATE") from None
