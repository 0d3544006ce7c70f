"""The config file: one TOML table of the server's settings, and the models to load."""

import tomllib
from pathlib import Path
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced_server.core.models import Preload

_MODEL_KEYS = ("path", "name", "container", "device")


def read_config(file: Path) -> tuple[dict[str, str], list[Preload]]:
    """Returns each setting as the text of its flag. A key may have `-` or `_`."""
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as cause:
        raise InvalidArgument(f"--config: {file}: {cause}", "BAD_SETTING") from None
    models = table.pop("models", [])
    if not isinstance(models, list):
        raise InvalidArgument(f"{file}: write each of the models as [[models]]", "BAD_SETTING")
    settings = {key.replace("-", "_"): _as_text(value) for key, value in table.items()}
    return settings, [_preload(file, each) for each in models]


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _preload(file: Path, given: Any) -> Preload:
    is_table = isinstance(given, dict) and all(isinstance(each, str) for each in given.values())
    if not is_table or "path" not in given or given.keys() - set(_MODEL_KEYS):
        message = f"{file}: a model has a path, and may have {', '.join(_MODEL_KEYS[1:])}, all text"
        raise InvalidArgument(f"{message}; this is {given}", "BAD_SETTING")
    if not (path := file.absolute().parent / Path(given["path"]).expanduser()).is_file():
        raise InvalidArgument(f"{file}: there is no model at {path}", "BAD_SETTING")
    return Preload(
        path, given.get("name", path.stem), given.get("container", ""), given.get("device", "cpu:0")
    )
