"""Functions as primitives: operands, constants, results, and what a trace refuses."""

import collections
import math

import numpy as np
import pytest

import deviced
from deviced import Spec
from support.oracle import assert_same, downloaded, in_numpy
from support.processes import run, script

X = np.arange(6, dtype="float32").reshape(2, 3)
State = collections.namedtuple("State", "mean count")


def test_a_function_compiles_once_for_each_shape_whatever_its_scalars(own_address):
    def step(x, rate, turn):
        return x * (1 - rate**turn) / (turn + 1) - -rate

    with deviced.connect(own_address) as client:
        executor = client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
        for x in (X, X[0]):
            for rate, turn in [(0.9, 1), (0.5, 7), (-0.0, 3)]:
                assert_same(np.asarray(stream.run(step, x, rate, turn)), step(x, rate, turn))
        assert client.primitive_cache.stats().builds == 2
        graph = deviced.trace(step, Spec((2, 3), "float32"), float, int)
        assert executor.get_or_create_primitive(graph).cache_status == "hit"
        assert graph in [each.descriptor for each in client.primitive_cache.entries()]
        assert_same(np.asarray(stream.run(graph, X, 1, True)), step(X, 1.0, 1))


@pytest.mark.parametrize("number", [True, 3, 1.5, 1 - 2j])
def test_the_parts_of_a_python_number_stay_python_numbers(fused, number):
    def function(x, n):
        return [x * each for each in (n.real, n.imag, n.conjugate(), np.real(n), np.imag(n))]

    for x in (X, X > 2):
        assert_same(fused(function, x, number), function(x, number))


def test_a_function_is_never_stale(stream):
    for factor, table in [
        (1, X),
        (1.0, X),
        (0.0, X + 1),
        (-0.0, -X),
        (2, np.tile(X, (9000, 1, 1))),
    ]:

        def function(x, factor=factor, table=table):
            return x.astype(int) * factor, x + table

        assert_same(downloaded(stream.run(function, X)), function(X))


def test_an_array_that_changes_while_it_is_traced(stream):
    def function(x):
        table = np.ones(10_000)
        first = x * table
        table[:] = 5
        return first, x * table, x + table

    assert_same(downloaded(stream.run(function, np.float32(2))), function(np.float32(2)))


def test_arrays_from_the_surroundings(executor, stream):
    large = np.random.default_rng(0).random((3, 200_000))
    on_device = stream.upload(X)

    def function(x):
        return (x + on_device * 2) @ large

    expected = (X + X * 2) @ large
    primitive = executor.get_or_create_primitive(deviced.trace(function, X))
    for runnable in (function, primitive.descriptor, primitive):
        assert_same(np.asarray(stream.run(runnable, X)), expected, rtol=1e-12)
    with pytest.raises(deviced.InvalidArgument, match="make them its arguments"):
        executor.container("graphs").put("f", primitive)


def test_nested_operands_and_results(executor, stream):
    def function(weights, state, mode, nothing, *, axis):
        assert (mode, nothing, type(state)) == ("sum", None, State)
        y = (weights["w"] * weights["more"][0]).sum(axis) + weights["more"][1]
        return {"y": y, "state": State(state.mean + 1, state.count + 1), "rest": [None, 7, y]}

    operands = {"w": X, "more": [X + 1, 2.0]}, State(X[0], 3), "sum", None
    graph = deviced.trace(function, *operands, axis=1)
    reordered = dict(reversed(operands[0].items()))
    for result in (
        stream.run(function, *operands, axis=1),
        stream.run(graph, reordered, *operands[1:]),
    ):
        assert_same(np.asarray(result["y"]), np.float32([10, 64]))
        assert_same(downloaded(result["state"]), [X[0] + 1, 4])
        assert np.asarray(result["state"].count) == 4
        assert result["rest"][0] is None
        assert_same(downloaded(result["rest"][1:]), [7, np.float32([10, 64])])
    for wrong in [({"w": X}, *operands[1:]), (*operands[:2], "max", None), operands[:1]]:
        with pytest.raises(deviced.InvalidArgument, match="was traced with"):
            stream.run(graph, *wrong)
    with pytest.raises(deviced.InvalidArgument, match=r"cannot take \(float32\[3\]"):
        stream.run(graph, {"w": X[0], "more": [X, 1.0]}, *operands[1:])


def test_results_that_need_no_work(fused):
    def function(x):
        y = np.sort(x)
        return x, x, x.T, x[0], X, y, y.reshape(3, 2), y[1], np.zeros_like(x), x.top_k(1)[1]

    expected = [X, X, X.T, X[0], X, X, X.reshape(3, 2), X[1], X * 0, [[2], [2]]]
    assert_same(fused(function, X), expected)


def test_another_process_runs_a_graph_from_a_container(address, executor):
    graph = deviced.trace(lambda x, k: {"y": x @ X.T * k}, X, float)
    executor.container("graphs").put("f", executor.get_or_create_primitive(graph))
    code = """
        f = executor.container("graphs").get("f")
        print(stream.download(stream.run(f, np.ones((2, 3), "f4"), 2.0)["y"]).tolist())
    """
    assert run(*script(address, code)).stdout == "[[6.0, 24.0], [6.0, 24.0]]\n"


def test_changes_in_place_are_seen_under_every_name(fused):
    def function(x, k):
        y = x * 1
        alias, total = y, y.sum()
        before = total
        alias += np.ones(3, "float64")
        np.sqrt(y, out=y)
        total += 1
        k *= 2
        for each in [y]:
            each *= k
        return y, alias, before, total

    assert_same(fused(function, X, 1.5), in_numpy(function, X, 1.5))


def test_arrays_without_axes_change_in_place_and_scalars_do_not(fused):
    def step(bias, scalar):
        for each in (bias, scalar, made := np.zeros_like(bias), total := bias * 2):
            each -= np.float64(0.5)
        return bias, scalar, made, total

    operands = np.array(1, "float32"), np.float32(1)
    assert_same(fused(step, *operands), in_numpy(step, *operands))


def test_parts_that_do_not_overlap_change_apart(fused):
    def function(x):
        first, second = np.split(x * 1, 2)
        first *= 0.5
        return first + second

    assert_same(fused(function, X), function(X))


def test_python_s_operators_leave_a_number_a_number(fused):
    def function(u, x, n, rate):
        masked = u + (1 << n), u & ((1 << n) - 1), u + (n & 1 | 2 ^ n >> 1), u - (~n < 0)
        return *masked, x * (0.5 * (n > 2)), x * +rate.real, x * (1 - (rate == 1))

    operands = np.uint8([250]), X, 3, 0.1
    assert_same(fused(function, *operands), function(*operands))


def test_containers_keep_their_names_and_classes(stream):
    graph = deviced.trace(lambda state: state.mean - state.count, State(X, X))
    swapped = collections.namedtuple("Swapped", "count mean")(count=X, mean=X * 3)
    assert_same(np.asarray(stream.run(graph, swapped)), X * 2)
    counts = collections.defaultdict(int, x=X)
    assert_same(np.asarray(stream.run(lambda d: d["x"] + d["absent"], counts)), X)
    assert list(counts) == ["x"]


def test_an_operand_is_taken_before_its_function_runs_and_a_constant_once(stream):
    given, table = X.copy(), np.ones((1000, 1, 1))
    result = stream.run(lambda x: given.fill(0) or x * 2, given)
    assert_same(np.asarray(result), X * 2)
    graph = deviced.trace(lambda x: sum(x * table for _ in range(500)), X)
    assert [each.kind for each in graph.instructions].count("constant") == 1


def test_a_change_through_a_view_is_refused_rather_than_lost():
    def through_a_view(x):
        row = x[0]
        row += 1
        return x

    def under_a_view(x):
        turned = x.T
        x += 1
        return turned * 2

    def through_a_chosen_row(x, row):
        chosen = x[row]
        chosen *= 0
        return x

    for call in ((through_a_view, X), (under_a_view, X), (through_a_chosen_row, X, 0)):
        with pytest.raises(deviced.Unimplemented, match="changed in place"):
            deviced.trace(*call)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, n: x if x.sum() > 0 else -x, "branch on <traced bool\\[\\]>.*np.where"),
        (lambda x, n: x * max(n, 1), "branch on.*by keyword"),
        (lambda x, n: np.asarray(x), "leave out np.asarray"),
        (lambda x, n: x / math.sqrt(n), "in place of math"),
        (lambda x, n: [x for _ in range(n)], "by keyword"),
        (lambda x, n: x.sum(axis=n), "by keyword"),
        (lambda x, n: x.reshape(n, -1), "by keyword"),
        (lambda x, n: x.sum().item(), "no value"),
        (lambda x, n: x * {1: 2}.get(n, 0), "look up.*by keyword"),
    ],
)
def test_a_traced_value_has_no_value(stream, function, advice):
    with pytest.raises(deviced.Unimplemented, match=advice):
        stream.run(function, X, 1)
    stream.sync()


def test_mistakes_raise_at_the_line_that_makes_them(stream):
    kept = []
    deviced.trace(lambda x: kept.append(x) or x, X)
    for function, error, message in [
        (lambda x: x @ x, deviced.InvalidArgument, "inner sizes"),
        (lambda x: x.astype("int8") + 300, deviced.InvalidArgument, "out of bounds"),
        (lambda x: None, deviced.InvalidArgument, "returned no array"),
        (lambda x: {x}, deviced.InvalidArgument, "not set"),
        (lambda x: x + kept[0], deviced.FailedPrecondition, "beyond its own trace"),
        (lambda x: stream.run("exp", x), deviced.InvalidArgument, "traced value"),
    ]:
        with pytest.raises(error, match=message):
            stream.run(function, X)
    stream.sync()


@pytest.mark.parametrize(
    ("function", "number", "message"),
    [
        (lambda x, n: x * (1 / n), 0, "division by zero"),
        (lambda x, n: x * 2**n, -1, "write an operand as float"),
        (lambda x, n: x * 7**n, 10**15, "beyond 64 bits"),
        (lambda x, n: x.astype("int8") + n, 300, "out of bounds"),
        (lambda x, n: x[n], 2, "out of bounds"),
    ],
)
def test_a_bad_scalar_fails_only_its_stream(executor, function, number, message):
    stream = executor.create_stream()
    stream.run(function, X, number)
    with pytest.raises(deviced.InvalidArgument, match=message):
        stream.sync()
    assert np.asarray(executor.create_stream().run(function, X, 1)).size


def test_a_graph_past_the_limit_is_refused():
    def endless(x):
        while True:
            x = -x

    with pytest.raises(deviced.InvalidArgument, match="too many instructions"):
        deviced.trace(endless, X)


async def test_asyncio(aio_executor):
    graph = deviced.trace(lambda x: np.exp(x * 0).sum(), X)
    primitive = await aio_executor.get_or_create_primitive(graph)
    async with aio_executor.create_stream() as stream:
        assert await stream.download(stream.run(primitive, X)) == 6
        assert await stream.download(stream.run(np.max, X)) == 5
    assert [each.kind for each in (await aio_executor.explain(graph)).kernels] == ["reduction"]
    assert (await (await aio_executor.fusion_analyses(graph)).get(2)).kind == "loop"
