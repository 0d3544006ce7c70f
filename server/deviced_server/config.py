"""The config file: one TOML table of the server's settings, and the models to load."""

import os
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced_server.core.containers import check_names
from deviced_server.core.models import Preload

_MODEL_KEYS = ("path", "name", "container", "device", "shared_with")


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
    preloads = [_preload(file, each) for each in models]
    for (_, container, name), count in Counter(
        (x.device, x.container, x.name) for x in preloads
    ).items():
        check_names(container, name)
        if count > 1:
            raise InvalidArgument(f"{file}: two models are named {name!r}", "BAD_SETTING")
    return settings, preloads


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _preload(file: Path, given: Any) -> Preload:
    is_table = isinstance(given, dict) and all(
        isinstance(each, str) or key == "shared_with" for key, each in given.items()
    )
    if not is_table or "path" not in given or given.keys() - set(_MODEL_KEYS):
        message = f"{file}: a model has a path, and may have {', '.join(_MODEL_KEYS[1:])}, all text"
        raise InvalidArgument(f"{message}; this is {given}", "BAD_SETTING")
    if not (path := file.absolute().parent / os.path.expanduser(given["path"])).is_file():
        raise InvalidArgument(f"{file}: there is no model at {path}", "BAD_SETTING")
    return Preload(
        path,
        given.get("name", path.stem),
        given.get("container", ""),
        given.get("device", "cpu:0"),
        [x.strip() for x in _as_text(given.get("shared_with", [])).split(",") if x.strip()],
    )
