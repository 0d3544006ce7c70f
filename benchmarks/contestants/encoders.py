"""A worker that encodes sentences, with a model of its own or the server's.

Arguments: its kind, the model's file and the server's address. It prints the seconds to its
first result. Then, for each line "ROWS SECONDS" that it reads, it works and prints each run's time.
"""

import json
import sys
import time

import numpy as np

TOKENS = 32
OUTPUT = "last_hidden_state"

kind, file, address = sys.argv[1:]

if kind.startswith("own"):
    import onnxruntime

    def start():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(kind == "own, one thread")  # 0 is its default.
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run([OUTPUT], inputs)[0]

else:
    import grpc._channel  # noqa: F401  gRPC imports it at the first connection.

    from deviced import OnnxModel, connect

    def start():
        executor = connect(address).get_or_create_executor("cpu:0")
        if kind == "by file":
            model = executor.get_or_create_primitive(OnnxModel(file))
        else:
            model = executor.container("models").get("encoder")
        stream = executor.create_stream()
        return lambda inputs: stream.download(stream.run(model, inputs)[OUTPUT])


def sentences(rows):
    ids = np.random.default_rng(rows).integers(1000, 30_000, (rows, TOKENS))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


inputs = sentences(1)
began = time.perf_counter()
first = (encode := start())(inputs)
print(json.dumps([time.perf_counter() - began, first[0, :, 0].tolist()]), flush=True)
for line in sys.stdin:
    rows, seconds = map(json.loads, line.split())
    inputs, moments = sentences(rows), [time.perf_counter()]
    while moments[-1] < moments[0] + seconds:
        encode(inputs)
        moments.append(time.perf_counter())
    print(json.dumps(np.diff(moments).tolist()), flush=True)
