"""The client of deviced: open a device once, compile once, load once, and use it from anywhere.

    with deviced.connect() as client:
        stream = client.get_or_create_executor("cpu:0").create_stream()
        print(stream.download(stream.run("add", [1, 2], 10)))

`deviced.aio` gives the same objects to asyncio programs.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deviced.public import *  # noqa: F403
else:
    # Loaded on first use: the server and users of the bare stubs import this package too, and
    # need neither NumPy nor the client.
    def __getattr__(name):
        if name == "aio":
            return importlib.import_module("deviced.aio")
        public = importlib.import_module("deviced.public")
        globals().update({each: getattr(public, each) for each in [*public.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module 'deviced' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "aio"]
