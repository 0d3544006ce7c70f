"""`deviced explain`: finds the graph that a command line names, and reports its plan."""

import dataclasses
import pkgutil
import re
import runpy
import sys
from pathlib import Path

from deviced.cli.output import Report
from deviced.common.errors import InvalidArgument, NotFound
from deviced.common.graph import Graph
from deviced.common.ops import Operand
from deviced.common.spec import Spec
from deviced.common.values import NUMBERS
from deviced.objects.client import Client
from deviced.tracing.recording import trace

_NUMBERS = {kind.__name__: kind for kind in NUMBERS}
_SPEC = re.compile(r"(\w+)[\[(:]((?:\d+[,x]?)*)[\])]?")


def explain(
    client: Client, graph: str, operands: list[str], device: str, dot: bool, measure: bool
) -> Report:
    if operands and ":" not in graph:
        raise InvalidArgument("a cached graph has its operands already")
    found = _traced(graph, operands) if ":" in graph else _cached(client, graph)
    plan = client.get_or_create_executor(device).explain(found, measure=measure)
    records = dataclasses.asdict(dataclasses.replace(plan, graph=None))  # type: ignore[arg-type]
    records["graph"] = str(found).splitlines()
    return Report(records, text=plan.to_dot() if dot else str(plan))


def _traced(name: str, operands: list[str]) -> Graph:
    """The function runs here, as the user's own program would. The server gets only its graph."""
    source, _, function = name.rpartition(":")
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).parent) if is_file else "")
    try:
        found = runpy.run_path(source)[function] if is_file else pkgutil.resolve_name(name)
    except (KeyError, ImportError, AttributeError, ValueError) as cause:
        raise NotFound(f"cannot load {function!r} from {source}: {cause!r}") from None
    try:
        return trace(found, *map(_operand, operands))
    except TypeError as cause:
        raise InvalidArgument(f"cannot trace {name}: {cause}") from None


def _operand(text: str) -> Operand:
    if (text := text.replace(" ", "")) in _NUMBERS:
        return _NUMBERS[text]
    if match := _SPEC.fullmatch(text):
        return Spec(list(map(int, re.findall(r"\d+", match[2]))), match[1])
    raise InvalidArgument(f"{text!r} is not an operand such as 'float32[64,128]' or 'float'")


def _cached(client: Client, digest: str) -> Graph:
    entries = (x for x in client.primitive_cache.entries() if x.digest.startswith(digest))
    graphs = {each.descriptor for each in entries if isinstance(each.descriptor, Graph)}
    if len(graphs) != 1:
        raise NotFound(
            f"{len(graphs)} cached graphs have a digest that starts with {digest!r}; give more of "
            "one from `deviced cache list`, or a function as FILE.py:NAME or MODULE:NAME"
        )
    return graphs.pop()
