"""Compiles one large graph, so that the executor's interpreter stays free for its streams.

Pickles come and go on standard input and output: `compile_graph`'s arguments, and its result or
its error.
"""

import gc
import os
import pickle
import sys

from deviced.common.errors import Error
from deviced_server.backends import open_device
from deviced_server.executor.process import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    gc.disable()  # Nearly all that planning makes lives to the end.
    descriptor, device, explains = pickle.load(sys.stdin.buffer)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print.
    driver = open_device(device)

    from deviced_server.executor.compiler import compile_graph  # Loads NumPy, so only now.

    outcome: object
    try:
        outcome = compile_graph(descriptor, device, driver, explains)
    except Error as error:
        outcome = error.to_proto()
    with output:
        pickle.dump(outcome, output)
