"""The state directory, which holds what outlives a server."""

import os
import stat
from pathlib import Path

from deviced.common.errors import PermissionDenied
from deviced_server import logs


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "deviced")


def open_folder(state_dir: Path, name: str) -> Path | None:
    """Returns a directory within it, or None if there can be none."""
    directory = state_dir.absolute() / name
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        found = {path: path.stat() for path in (state_dir, directory)}
    except OSError as cause:
        logs.warning("this will not outlive the server", folder=directory, cause=cause)
        return None
    for path, status in found.items():
        # In a sticky directory, others cannot replace what is ours.
        is_guarded = path == state_dir and status.st_mode & stat.S_ISVTX
        is_open = status.st_mode & (stat.S_IWOTH if path == state_dir else 0o022) and not is_guarded
        if is_open or status.st_uid not in (os.geteuid(), 0):
            raise PermissionDenied(
                f"others can write to {path}, and the server would trust code and tokens there; "
                "make it private, or choose another --state-dir",
                "UNSAFE_DIRECTORY",
            )
    return directory
