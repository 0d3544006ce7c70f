"""Sentence search from eight web workers, which share one model and one copy of the embeddings.

    pip install '.[onnx]' gunicorn huggingface-hub 'tokenizers>=1'
    deviced-server &
    gunicorn --workers 8 --chdir examples search:app
    curl 'localhost:8000/?q=my+bike+has+a+flat+tyre'

SEARCH_CORPUS names a text file to search, with one sentence on each line.
"""

import functools
import hashlib
import json
import os
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import deviced

ENCODER = "Xenova/all-MiniLM-L6-v2"
BATCH = 128
PADDING = Padding(pad_to_multiple_of=8)  # Few lengths, so few graphs to compile.

corpus_file = Path(os.environ.get("SEARCH_CORPUS", Path(__file__).with_name("sentences.txt")))
sentences = list(filter(str.strip, corpus_file.read_text("utf-8-sig").splitlines()))
version = hashlib.sha256(json.dumps(sentences).encode()).hexdigest()
tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json")).compile()


def pool(hidden, mask):
    total = (hidden * mask[:, :, None].astype("float32")).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def embed(stream, model, texts):
    encoded = tokenizer.encode_batch(texts, padding=PADDING, truncation=Truncation(256))
    ids = np.array([each.ids for each in encoded])
    mask = stream.upload(np.array([each.attention_mask for each in encoded]))
    outputs = stream.run(model, input_ids=ids, attention_mask=mask, token_type_ids=ids * 0)
    return stream.run(pool, outputs["last_hidden_state"], mask)


@functools.cache
def device():
    """Each worker connects at its first request, which is after any fork."""
    return deviced.connect(name="search").get_or_create_executor("cpu:0")


def shared(executor):
    """Whichever worker finds them absent loads them, while the others wait."""
    container = executor.container("search")

    def load_model():
        file = hf_hub_download(ENCODER, "onnx/model.onnx")
        return executor.get_or_create_primitive(deviced.OnnxModel(file))

    def embed_corpus():
        with executor.create_stream() as stream:
            batches = (sentences[at : at + BATCH] for at in range(0, len(sentences), BATCH))
            return np.concatenate([embed(stream, model, each) for each in batches])

    model = container.get_or_create(ENCODER, load_model)
    return model, container.get_or_create(version, embed_corpus)


def search(query: str, count: int) -> list[dict[str, object]]:
    model, embeddings = shared(executor := device())
    with executor.create_stream() as stream:  # Its own, so that a request that fails does so alone.
        scores = embeddings @ embed(stream, model, [query]).reshape(-1)
        best, places = map(stream.download, stream.run("top_k", scores, k=count))
    return [
        {"sentence": sentences[n], "score": float(x)} for n, x in zip(places, best, strict=True)
    ]


def app(environ, start_response):
    given = {name: values[0] for name, values in parse_qs(environ["QUERY_STRING"]).items()}
    try:
        status, body = "200 OK", {"found": search(given.get("q", ""), int(given.get("k", 3)))}
    except (ValueError, deviced.InvalidArgument) as cause:
        status, body = "400 Bad Request", {"error": str(cause)}
    except deviced.Error as cause:
        status, body = "503 Service Unavailable", {"error": str(cause)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(body | {"worker": os.getpid()}).encode()]
