"""Tuples, lists and dicts of arrays, to and from a flat list and a layout that JSON can hold."""

import collections
import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced.common.spec import Spec
from deviced.common.values import NUMBERS

# 0 for a leaf; None or text for itself; or else a container's kind, keys and items.
Layout = Any

_LEAF = 0


def flatten(nest: Any, leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Layout:
    """Appends the leaves, and returns the layout."""
    if nest is None or isinstance(nest, str):
        return nest
    if not isinstance(nest, tuple | list | Mapping) or is_leaf(nest):
        leaves.append(nest)
        return _LEAF
    if isinstance(nest, Mapping):
        if not all(isinstance(key, str | int) for key in nest):
            raise InvalidArgument("the keys of a dict of arrays are text or integers", "BAD_TYPE")
        kind, keys, items = "dict", list(nest), list(nest.values())
    elif hasattr(nest, "_fields"):
        kind, keys, items = type(nest).__name__, list(nest._fields), list(nest)
    else:
        kind, keys, items = "list" if isinstance(nest, list) else "tuple", [], list(nest)
    return [kind, keys, [flatten(each, leaves, is_leaf) for each in items]]


def is_one_operand(nest: Any) -> bool:
    """A list of numbers is an array, as it is for an op."""
    if isinstance(nest, Spec):
        return True
    return (
        type(nest) is list
        and bool(nest)
        and all(
            isinstance(each, NUMBERS) or (type(each) is list and is_one_operand(each))
            for each in nest
        )
    )


def rebuild(layout: Layout, leaves: Iterator[Any], like: Any = None) -> Any:
    """`like` is a nest of this layout, if there is one, whose containers keep their classes."""
    if not isinstance(layout, list):
        return next(leaves) if layout == _LEAF else layout
    kind, keys, layouts = layout
    models = like.values() if isinstance(like, Mapping) else like or [None] * len(layouts)
    items = [rebuild(each, leaves, model) for each, model in zip(layouts, models, strict=True)]
    if kind == "dict":
        rebuilt = copy.copy(like) if isinstance(like, dict) else {}  # It may be of a subclass.
        rebuilt.update(zip(keys, items, strict=True))
        return rebuilt
    if keys:
        return (type(like) if like else _named_tuple(kind, *keys))._make(items)
    return items if kind == "list" else tuple(items)


def gather(layout: Layout, nest: Any, leaves: list[Any]) -> None:
    """Appends the leaves of a nest that must have this layout, its names in any order."""
    if layout == _LEAF:
        leaves.append(nest)
        return
    if isinstance(layout, list):
        kind, keys, layouts = layout
        if kind == "dict" and isinstance(nest, Mapping) and nest.keys() == set(keys):
            nest = [nest[key] for key in keys]
        elif kind == "dict":
            raise _misfit(f"a dict of {keys}", nest)
        elif keys and hasattr(nest, "_fields"):
            gather(["dict", keys, layouts], nest._asdict(), leaves)
            return
        if not isinstance(nest, tuple | list) or len(nest) != len(layouts):
            raise _misfit(f"{len(layouts)} operands", nest)
        for each, item in zip(layouts, nest, strict=True):
            gather(each, item, leaves)
    elif type(nest) is not type(layout) or nest != layout:
        raise _misfit(repr(layout), nest)


def pack(operands: Layout, results: Layout) -> str:
    return json.dumps([operands, results], separators=(",", ":"))


@functools.lru_cache(1024)
def unpack(text: str, operands: int, results: int) -> tuple[Layout, Layout]:
    """A graph from another language has no layout: its operands and results are flat."""
    if text:
        try:
            of_operands, of_results = json.loads(text)
            rebuild(of_operands, iter(range(operands)))
            rebuild(of_results, iter(range(results)))
        except (TypeError, ValueError, StopIteration):
            raise InvalidArgument(
                "the graph's layout is not the Python client's; leave it empty", "BAD_GRAPH"
            ) from None
        return of_operands, of_results
    flat_results = _LEAF if results == 1 else ["tuple", [], [_LEAF] * results]
    return ["tuple", [], [_LEAF] * operands], flat_results


@functools.lru_cache(256)
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _misfit(expected: str, nest: Any) -> InvalidArgument:
    if isinstance(nest, Mapping):
        given = f"a dict of {list(nest)}"
    else:
        given = str(len(nest)) if isinstance(nest, tuple | list) else repr(nest)[:80]
    message = f"the graph was traced with {expected}, and is given {given}"
    return InvalidArgument(message, "OPERAND_MISMATCH")
