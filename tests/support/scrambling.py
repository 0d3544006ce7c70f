"""Makes malformed requests."""

import contextlib

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from deviced.common.ops import OPS

KEYS = ["axis", "axes", "shape", "dtype", "key", "k", "n", "s", "stop", "num", "n_rows", "", "\0"]
WORDS = [*OPS, *KEYS, "float32", "cpu:0", "cpu:*", "a:b", "*", "é" * 600]
NUMBERS = [0, 0, 1, 1, 1, 2, 2, 3, 4, 5, -1, 2**31 - 1, 2**63 - 1]


def scramble(message, rng, scope, depth=0):
    """Fills a message with values that are plausible enough to get past the first checks."""
    for field in rng.sample(list(message.DESCRIPTOR.fields), len(message.DESCRIPTOR.fields)):
        slot = getattr(message, field.name)
        if field.name in scope and rng.random() < 0.95:
            setattr(message, field.name, scope[field.name])
        elif field.name in ("after", "sequence", "sandbox") or depth > 7 or rng.random() < 0.15:
            continue
        elif field.message_type and field.message_type.GetOptions().map_entry:
            for key in rng.sample(KEYS, rng.randrange(3)):
                if isinstance(slot[key], int | str):
                    slot[key] = rng.choice(range(5) if type(slot[key]) is int else WORDS)
                else:
                    scramble(slot[key], rng, scope, depth + 1)
        elif field.message_type:
            parts = [slot.add() for _ in range(rng.randrange(3))] if field.is_repeated else [slot]
            for part in parts:
                scramble(part, rng, scope, depth + 1)
        else:
            pool = {
                Field.TYPE_STRING: WORDS,
                Field.TYPE_BYTES: [b"", bytes(4), bytes(8)],
                Field.TYPE_BOOL: [False, True],
                Field.TYPE_DOUBLE: [0.0, 1.5, -1.0, np.nan, np.inf],
            }.get(field.type, NUMBERS)
            with contextlib.suppress(ValueError):  # Out of the field's range.
                if field.is_repeated:
                    slot.extend(rng.choices(pool, k=rng.randrange(3)))
                else:
                    setattr(message, field.name, rng.choice(pool))


def mutated(encoded, rng):
    """Cuts, doubles or changes some of a request's bytes."""
    at, data = rng.randrange(len(encoded) + 1), bytearray(encoded)
    data[at : at + rng.choice([0, 1, 1, len(data)])] = rng.choice(
        [rng.randbytes(rng.randrange(4)), encoded[at:]]
    )
    return bytes(data)
