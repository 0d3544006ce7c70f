"""The grammar of device names, such as /job:train/replica:0/task:5/device:GPU:1."""

import re
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

from deviced.common.errors import InvalidArgument

WORD = r"[A-Za-z][A-Za-z0-9_]*"
MAX_NUMBER = 2**31 - 1

_NUMBER = r"0*[0-9]{1,10}"
_LOCAL_NAME = re.compile(rf"({WORD}):({_NUMBER})")
_SEGMENTS = [
    re.compile(rf"job:(?P<job>{WORD}|\*)"),
    re.compile(rf"replica:(?P<replica>{_NUMBER}|\*)"),
    re.compile(rf"task:(?P<task>{_NUMBER}|\*)"),
    re.compile(rf"device:(?P<type>{WORD}|\*)(?::(?P<id>{_NUMBER}|\*))?"),
]
_LEGACY_SEGMENT = re.compile(r"/(cpu|CPU|gpu|GPU):(?=[^/])")
_LOOSE_SEGMENT = re.compile(r"/(cpu|gpu|cuda|opencl):(?=[^/])", re.IGNORECASE | re.ASCII)
_LOCAL_PATTERN = re.compile(rf"({WORD}|\*):({_NUMBER}|\*)")


def canonical_type(device_type: str) -> str:
    """Returns the type as devices state it, from any spelling that people use."""
    upper = device_type.strip().upper()
    return "GPU" if upper == "CUDA" else upper


@dataclass(frozen=True)
class DeviceName:
    """A device's name, or a pattern: a field that is None is unset."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    id: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a full name, with its segments in any order, or a local one such as "GPU:1"."""
        if _LOCAL_NAME.fullmatch(text):
            return cls._from_segments(f"/device:{text}", text)
        spelled_out = _LEGACY_SEGMENT.sub(lambda short: f"/device:{short[1].upper()}:", text)
        return cls._from_segments(spelled_out, text)

    @classmethod
    def parse_loosely(cls, text: str) -> Self:
        """Like `parse`, but ignores outer spaces and the type's case, and takes "cuda:*"."""
        stripped = text.strip()
        if _LOCAL_PATTERN.fullmatch(stripped):
            stripped = f"/device:{stripped}"
        name = cls._from_segments(_LOOSE_SEGMENT.sub(r"/device:\1:", stripped), text)
        return replace(name, type=name.type and canonical_type(name.type))

    @classmethod
    def _from_segments(cls, text: str, as_given: str) -> Self:
        def malformed(why: str) -> InvalidArgument:
            return InvalidArgument(
                f"{as_given!r} is not a device name: {why}; write one like 'cpu:0' or "
                "'/job:localhost/replica:0/task:0/device:CPU:0'",
                "BAD_DEVICE_NAME",
            )

        if text in ("", "/"):
            return cls()
        before_slash, *segments = text.split("/")
        if before_slash:
            raise malformed("it is neither TYPE:NUMBER nor starts with '/'")
        fields: dict[str, Any] = {}
        for segment in segments:
            match = next(filter(None, (each.fullmatch(segment) for each in _SEGMENTS)), None)
            if match is None:
                raise malformed(f"'/{segment}' is no job, replica, task or device segment")
            for field, value in match.groupdict().items():
                if field in fields:
                    raise malformed(f"it gives the {field} twice")
                if value in (None, "*"):
                    fields[field] = None
                elif field in ("job", "type"):
                    fields[field] = value
                else:
                    fields[field] = int(value[-10:])
                    if fields[field] > MAX_NUMBER:
                        raise malformed(f"the {field} is over {MAX_NUMBER}")
        return cls(**fields)

    def __str__(self) -> str:
        prefix = {"job": self.job, "replica": self.replica, "task": self.task}
        text = "".join(f"/{field}:{value}" for field, value in prefix.items() if value is not None)
        if self.type is None:
            return text
        return f"{text}/device:{self.type}:{'*' if self.id is None else self.id}"

    @property
    def is_complete(self) -> bool:
        return None not in astuple(self)

    def completed_by(self, base: "DeviceName") -> "DeviceName":
        """Fills the unset fields from `base`, which must have all five."""
        if not base.is_complete:
            raise InvalidArgument(f"the base name '{base}' leaves a field unset", "BAD_DEVICE_NAME")
        return DeviceName(*(theirs if ours is None else ours for ours, theirs in self._pairs(base)))

    def matches(self, name: "DeviceName") -> bool:
        """Says whether every field set in this pattern is the same in `name`."""
        return all(ours in (None, theirs) for ours, theirs in self._pairs(name))

    def is_compatible_with(self, other: "DeviceName") -> bool:
        """Says whether some device could match both."""
        return all(None in pair or pair[0] == pair[1] for pair in self._pairs(other))

    def shares_address_space_with(self, other: "DeviceName") -> bool:
        """Says whether both name the same job, replica and task."""
        return all(ours is not None and ours == theirs for ours, theirs in self._pairs(other)[:3])

    def _pairs(self, other: "DeviceName") -> list[tuple[Any, Any]]:
        return list(zip(astuple(self), astuple(other), strict=True))
