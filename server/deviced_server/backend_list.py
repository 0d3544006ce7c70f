"""The back ends that this server has: each folder in `backends` with a `backend.toml`.

It is data, as the server's own process must import none of them.
"""

import tomllib
from pathlib import Path
from typing import Any

_FILES = sorted(Path(__file__).with_name("backends").glob("*/backend.toml"))
_DESCRIBED: dict[str, Any] = {x.parent.name: tomllib.loads(x.read_text()) for x in _FILES}

# Each one's name, by the type of its devices.
BACKENDS: dict[str, str] = {each["device_type"]: name for name, each in _DESCRIBED.items()}
# The modules that each one's extra installs. Of two that find the same card, the first serves it.
ACCELERATORS: dict[str, list[str]] = {
    name: each["needs"] for name, each in _DESCRIBED.items() if name != "host"
}
