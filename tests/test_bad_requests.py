"""A malformed request gets the right status and a cause, and costs nobody else anything."""

import grpc
import pytest

import deviced
from support.raw import METHODS, Raw, declare, error_info, multicallable, op, request, spec, upload

INVALID, NOT_FOUND, EXISTS = "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS"
ADD = op("add", spec(2), spec(2))
SCALE = op("multiply", spec(2), {"scalar": "SCALAR_TYPE_FLOAT"})
ARRAY, NEW = 2, 50
X = {"parameter": {"array": spec(2)}}


@pytest.fixture(autouse=True)
def _a_bystander_loses_nothing(client, executor, stream):
    kept = stream.upload([1, 2])
    yield
    assert stream.download(stream.run("add", kept, 1)).tolist() == [2, 3]
    assert client.get_executor("cpu:0") is executor


def run(*inputs, **fields):
    return {"stream": 1, "run": {"inputs": inputs, "outputs": [NEW]} | fields}


def graph(*instructions, outputs=None):
    last = [len(instructions) - 1] if instructions else []
    return {"graph": {"instructions": instructions, "outputs": outputs or last}}


def inline(array_spec, data=b""):
    return {"stream": 1, "upload": {"array": NEW, "spec": array_spec, "data": data}}


async def assert_refused(call, code, cause):
    with pytest.raises(grpc.RpcError) as failure:
        await call
    assert failure.value.code().name == code
    assert cause in failure.value.details()
    assert error_info(failure.value).reason.isupper()


@pytest.mark.parametrize(
    ("command", "descriptor", "code", "cause"),
    [
        (run(ARRAY, 99), ADD, NOT_FOUND, "no array 99"),
        (run(ARRAY, 0), ADD, INVALID, "never 0"),
        (run(ARRAY, 1), ADD, INVALID, "handle 1 is no array"),
        (run(ARRAY), ADD, INVALID, "built for (float32[2], float32[2]) and given (float32[2])"),
        (run(ARRAY, ARRAY), op("add", spec(3), spec(3)), INVALID, "built for (float32[3]"),
        (run(ARRAY, scalars=[{"int_value": 1}]), SCALE, INVALID, "given (float32[2], 1)"),
        (run(ARRAY, ARRAY, primitive=1), ADD, INVALID, "its batch has 1"),
        (run(ARRAY, ARRAY, outputs=[]), ADD, INVALID, "needs 1 distinct output"),
        (run(ARRAY, ARRAY, outputs=[ARRAY]), ADD, EXISTS, "handle 2 is in use"),
        (run(ARRAY, ARRAY, outputs=[0]), ADD, INVALID, "must not be 0"),
        (run(), {}, INVALID, "descriptor is empty"),
        (run(), graph(), INVALID, "results are one or more arrays"),
        (run(), graph(X, outputs=[1]), INVALID, "there is no instruction 1"),
        (run(), graph(X, {}), INVALID, "instruction 1: it is empty"),
        (run(), graph(X, {"op": "exp", "operands": [1]}), INVALID, "does not come before it"),
        (run(), graph(X, {"op": "matmul", "operands": [0]}), INVALID, "instruction 1: matmul"),
        (run(), graph(X, {"pick": 0, "operands": [0]}), INVALID, "needs one op with"),
        (run(), graph(X, {"arithmetic": "neg", "operands": [0]}), INVALID, "on scalars are"),
        (run(), graph({"literal": {}}), INVALID, "results are one or more arrays"),
        (run(), graph({"constant": {"spec": spec(2)}}), INVALID, "its data has 0"),
        (run(), graph(*[{}] * 500), INVALID, "instruction 0: it is empty"),
        (run(), graph(*[{}] * 100_001), INVALID, "too many instructions"),
        (run(ARRAY, ARRAY), graph(X), INVALID, "the graph was built for (float32[2])"),
        (run(), op("eval"), INVALID, "no op named 'eval'"),
        (run(), op("é" * 50_000), INVALID, "no op named"),
        (run(), op("x" * 300_000), INVALID, "too many bytes in a descriptor"),
        (run(), op("add", spec(2), spec(3)), INVALID, "broadcast"),
        (run(), op("sum", spec(2), out={"text": "x"}), INVALID, "unexpected keyword"),
        (run(), op("sum", spec(2), axis={}), INVALID, "no value"),
        (run(), op("astype", spec(2), dtype={"text": "O"}), INVALID, "do not hold 'O'"),
        (inline(spec(2), bytes(7)), ADD, INVALID, "has 8 bytes, and its data has 7"),
        (inline(spec(2**62, 4)), ADD, INVALID, "too large"),
        (inline(spec(0, 2**62, 2**62)), ADD, INVALID, "too large"),
        (inline(spec(-1, -2), bytes(8)), ADD, INVALID, "negative"),
        (inline(spec(*[1] * 33), bytes(4)), ADD, INVALID, "too many axes"),
        (inline({"dtype": 99}), ADD, INVALID, "dtype 99"),
        ({"stream": 1, "wait": 1}, ADD, INVALID, "itself"),
        ({"stream": 1, "wait": ARRAY}, ADD, INVALID, "no event or stream"),
        ({"stream": 1}, ADD, INVALID, "command is empty"),
        ({"stream": 99, "record": NEW}, ADD, NOT_FOUND, "no stream 99"),
        ({"stream": 1, "create": {}}, ADD, EXISTS, "in use"),
        ({"stream": 1, "set_name": "x" * 1025}, ADD, INVALID, "limit is 1,024"),
        ({"stream": 1, "return_sub_stream": 1}, ADD, INVALID, "was not lent by"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_bad_command(raw, command, descriptor, code, cause):
    await raw.enqueue(upload(1, ARRAY, [1, 2]))
    await assert_refused(raw.enqueue(command, descriptors=[descriptor]), code, cause)
    assert (await raw.read(ARRAY)).tolist() == [1, 2]


async def test_rejected_work_fails_its_stream_in_turn_and_its_result(raw):
    await raw.enqueue(declare(1, ARRAY, 2))
    await assert_refused(raw.enqueue(run(99, 99), descriptors=[ADD]), NOT_FOUND, "no array 99")
    await raw.send_chunks(ARRAY, bytes(8))
    assert (await raw.read(ARRAY)).tolist() == [0, 0]
    for later in (raw.read(NEW), raw.scoped("SyncStream", stream=1)):
        await assert_refused(later, NOT_FOUND, "no array 99")


async def test_handles_mean_nothing_to_another_lease(raw):
    await raw.enqueue(upload(1, ARRAY, [1, 2]))
    other = await Raw.open(raw.channel)
    await assert_refused(other.read(ARRAY), NOT_FOUND, "this lease has no array 2")
    await other.enqueue(frees=[ARRAY, 1])
    await other.close()
    assert (await raw.read(ARRAY)).tolist() == [1, 2]


@pytest.mark.parametrize("chunks", [[], [bytes(7)], [bytes(8), b"1"]])
async def test_an_upload_of_the_wrong_size_makes_no_array(raw, chunks):
    await raw.enqueue(declare(1, ARRAY, 2))
    for call in (raw.send_chunks(ARRAY, *chunks), raw.read(ARRAY)):
        await assert_refused(call, INVALID, "has 8 bytes")


async def test_requests_past_a_limit(raw):
    await raw.enqueue(declare(1, ARRAY, 2**45))
    await assert_refused(raw.send_chunks(ARRAY), "RESOURCE_EXHAUSTED", "cannot allocate")
    await assert_refused(raw.read(ARRAY), "RESOURCE_EXHAUSTED", "cannot allocate")
    await raw.enqueue({"stream": 90, "create": {}}, declare(90, 91, 2**20))
    await assert_refused(raw.read(91), INVALID, "use ArrayService.Download")
    await assert_refused(raw.enqueue(*[{}] * 4097), INVALID, "too many commands: 4,097")
    await assert_refused(raw.enqueue(frees=range(65_537)), INVALID, "too many frees")
    oversized = raw.enqueue(inline(spec(1), bytes(9 << 20)))
    assert await oversized.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_stream_past_the_limit_says_so(address):
    with deviced.connect(address) as client:
        executor = client.get_executor("cpu:0")
        streams = [executor.create_stream() for _ in range(65_537)]
        streams[-2].sync()
        with pytest.raises(deviced.ResourceExhausted, match="65,536 streams"):
            streams[-1].sync()


async def test_an_unknown_lease_or_executor(raw):
    for scope, code, cause in [
        ({"lease_id": ""}, INVALID, "needs a lease_id"),
        ({"lease_id": "guess"}, "ABORTED", "lease is unknown"),
        ({"executor_id": 0}, INVALID, "needs an executor_id"),
        ({"executor_id": 2**63}, NOT_FOUND, "no executor"),
    ]:
        await assert_refused(raw.call("GetStream", scope=raw.scope | scope, stream=1), code, cause)


@pytest.mark.parametrize("name", METHODS)
async def test_bytes_that_are_no_request(raw, name):
    garbage = b"\xff\xff\xff"
    call = multicallable(raw.channel, name, encoded=True)
    call = call(iter([garbage]) if METHODS[name].client_streaming else garbage)
    assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("depth", [47, 48, 49, 50])
async def test_nesting_at_protobufs_limit(raw, depth):
    deep = request("GetOrCreatePrimitive", scope=raw.scope, primitive_descriptor=op("zeros"))
    attribute = deep.primitive_descriptor.op.attributes["shape"]
    for _ in range(depth):
        attribute = attribute.list.items.add()
    attribute.text = "x"
    loan = request("CreateSubStream", scope=raw.scope, stream=99, sub_stream=NEW)
    unknown_groups = b"\x7b" * 2 * depth + b"\x7c" * 2 * depth
    for name, encoded in [
        ("GetOrCreatePrimitive", deep.SerializeToString()),
        ("CreateSubStream", loan.SerializeToString() + unknown_groups),
    ]:
        code = await multicallable(raw.channel, name, encoded=True)(encoded).code()
        assert code.name in (INVALID, NOT_FOUND)


async def test_a_rejected_array_passes_on_its_own_cause(raw):
    await raw.scoped("CreateStream", stream=3)
    reader = {"stream": 3, "run": {"inputs": [NEW, NEW], "outputs": [NEW + 1]}}
    for call in (
        lambda: raw.enqueue(inline(spec(2)), reader, descriptors=[ADD]),
        lambda: raw.read(NEW + 1),
    ):
        await assert_refused(call(), INVALID, "its data has 0")


async def test_a_copy_of_itself(raw):
    copy = {"array": NEW, "source_executor_id": raw.executor_id, "source_array": NEW}
    await assert_refused(raw.enqueue(declare(1, NEW, 2), query={"copy": copy}), INVALID, "itself")
