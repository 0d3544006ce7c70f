"""`deviced run`: one run of an ONNX model on .npy files."""

import re
from pathlib import Path

import numpy as np

from deviced.cli.arrays import read_array, write_array
from deviced.cli.output import Report
from deviced.common.errors import InvalidArgument
from deviced.common.model import OnnxModel
from deviced.objects.client import Client

_SHOWN = 6


def run(client: Client, model: str, inputs: list[str], outputs: list[str], device: str) -> Report:
    arrays = {name: read_array(file) for name, file in _files("--input", inputs).items()}
    files = _files("--output", outputs)
    executor = client.get_or_create_executor(device)
    primitive = executor.get_or_create_primitive(OnnxModel(model))
    if unknown := files.keys() - primitive.outputs.keys():
        raise InvalidArgument(
            f"the model's outputs are {list(primitive.outputs)}, not {min(unknown)!r}"
        )
    if taken := [each for each in files.values() if Path(each).exists()]:
        raise InvalidArgument(f"{taken[0]} exists")
    stream, rows = executor.create_stream(), []
    for name, array in stream.run(primitive, arrays).items():
        if name in files:
            write_array(stream, array, name, files[name])
        first = np.asarray(array.reshape(-1)[:_SHOWN]).tolist()
        shown = " ".join(
            f"{each:.6g}" if type(each) is float else str(each) for each in first
        ) + " ..." * (array.size > _SHOWN)
        rows.append(
            {"output": name, "spec": str(array.spec()), "file": files.get(name), "values": shown}
        )
    return Report(rows, ["output", "spec", "file", "values"])


def _files(flag: str, pairs: list[str]) -> dict[str, str]:
    if wrong := [each for each in pairs if not re.fullmatch(".+=.+", each)]:
        raise InvalidArgument(f"{flag} takes NAME=FILE.npy, and not {wrong[0]!r}")
    return {name: str(Path(file).expanduser()) for name, file in (x.split("=", 1) for x in pairs)}
