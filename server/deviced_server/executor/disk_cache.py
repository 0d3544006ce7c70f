"""Keeps compiled graphs across restarts. Whatever goes wrong here costs only a compile."""

import contextlib
import hashlib
import logging
import os
import tempfile
import threading
from pathlib import Path

# A sweep goes somewhat below the bound, so that the next few entries need none.
_AFTER_A_SWEEP = 0.9
_SWEEPS_PER_FILLING = 16


class DiskCache:
    """One file for each entry, the least recently used going first. Processes may share it.

    A file holds a checksum of its key and its contents, and then the contents. So one that is cut
    short, damaged, or moved here from another key or machine is a miss.
    """

    def __init__(self, directory: Path, capacity: int, fingerprint: str) -> None:
        self._directory = directory
        self._capacity = capacity
        self._fingerprint = hashlib.sha256(fingerprint.encode()).digest()
        self._lock = threading.Lock()
        self._room = 0  # What this process may write before it looks at the directory again.
        self._has_warned = False

    def get(self, key: bytes) -> bytes | None:
        if not self._capacity:
            return None
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        contents = stored[hashlib.sha256().digest_size :]
        if stored != _checksum(path, contents) + contents:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return contents

    def put(self, key: bytes, contents: bytes) -> None:
        path = self._path(key)
        stored = _checksum(path, contents) + contents
        if len(stored) > self._capacity * _AFTER_A_SWEEP:
            return
        try:
            for each in (self._directory.parent, self._directory):
                each.mkdir(0o700, exist_ok=True)
            with self._lock:
                if len(stored) > self._room:
                    self._sweep(len(stored))
                self._room -= len(stored)
            # There is no fsync: after a power cut, the checksum tells.
            with contextlib.ExitStack() as on_failure:
                with tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as draft:
                    on_failure.callback(os.unlink, draft.name)
                    draft.write(stored)
                os.replace(draft.name, path)
                on_failure.pop_all()
        except OSError as cause:
            if not self._has_warned:
                logging.warning("compiled graphs are not being kept: %s", cause)
            self._has_warned = True

    def _path(self, key: bytes) -> Path:
        return self._directory / hashlib.sha256(self._fingerprint + key).hexdigest()

    def _sweep(self, needed: int) -> None:
        """Drafts that a killed process left behind count too, and go in their turn."""
        files = []
        for entry in os.scandir(self._directory):
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in files)
        is_full = used + needed > self._capacity
        for _, size, path in sorted(files) if is_full else ():
            if used + needed <= self._capacity * _AFTER_A_SWEEP:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        self._room = min(self._capacity - used, self._capacity // _SWEEPS_PER_FILLING)


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()
