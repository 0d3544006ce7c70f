"""`deviced containers show`, `put` and `get`, and the .npy files that arrays travel in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.cli.output import Report, new_file, progress_bar
from deviced.common.errors import InvalidArgument
from deviced.common.model import OnnxModel
from deviced.common.spec import Spec
from deviced.objects.array import Array
from deviced.objects.client import Client
from deviced.objects.container import Storable
from deviced.objects.stream import Stream


def show_container(client: Client, name: str) -> Report:
    found = []
    own = ("", client.identity().name)
    for executor in (each for each in client.list_executors() if each.identity in own):
        for key, held in executor.container(name).describe().items():
            value = held if isinstance(held, Spec) else held.title
            found.append({"device": executor.device.name, "name": key, "value": str(value)})
    return Report(found, ["device", "name", "value"], "the container is empty or absent")


def put_array(client: Client, container: str, name: str, file: str, device: str) -> Report:
    executor = client.get_or_create_executor(device)
    value: Storable
    if file.lower().endswith(".onnx"):
        value = executor.get_or_create_primitive(OnnxModel(file))
    else:
        values = read_array(file)
        with progress_bar(name, values.nbytes) as progress:
            value = executor.create_stream().upload(values, progress=progress)
    executor.container(container).update({name: value})
    return show_container(client, container)


def get_array(client: Client, container: str, name: str, file: str, device: str) -> Report:
    executor = client.get_executor(device)
    if not isinstance(array := executor.container(container).get(name), Array):
        raise InvalidArgument(f"{name!r} is a primitive, and no array")
    write_array(executor.create_stream(), array, name, file)
    return Report({"file": file, "value": str(array._spec)})


def read_array(file: str) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.lib.format.open_memmap(file, "r")
    except ValueError as cause:
        raise InvalidArgument(f"{file} is not a .npy file of numbers: {cause}") from None
    if values.dtype.kind == "V":
        raise InvalidArgument(f"{file} does not name its element type; save bfloat16 as float32")
    return values


def write_array(stream: Stream, array: Array, name: str, file: str) -> None:
    with new_file(file) as out:
        with progress_bar(name, array.nbytes) as progress:
            values = stream.download(array, progress=progress)
        # The format has no name for bfloat16, and float32 loses nothing of it.
        np.save(out, values.astype(np.float32) if array._spec.is_for_storage else values)
