"""The CPU and memory limits that control groups, v1 or v2, put on this process."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path) -> float:
    """Returns how many cores' worth of time this process may use."""
    quotas = [math.inf]
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if words and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def memory_limit(root: Path) -> float:
    files = ("memory.max", "memory.limit_in_bytes")
    words = [word for group in _groups(root, "memory") for f in files for word in _words(group / f)]
    return min((int(word) for word in words if word.isdigit()), default=math.inf)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's group and each visible ancestor, as the tightest of them binds."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the mount may be the group itself, which the walk reaches last.
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        relative = PurePosixPath(group).relative_to("/")
        yield from (mount / each for each in (relative, *relative.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    return file.read_text().strip().split(separator) if file.is_file() else []
