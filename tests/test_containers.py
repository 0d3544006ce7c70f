import asyncio
import contextlib
import os
import signal

import numpy as np
import pytest

import deviced
from support.processes import script, started, wait_until
from support.work import Gate, fail


@pytest.fixture
def weights(executor):
    return executor.container("my_model/v1.0")


def test_resources_outlive_their_client_and_are_held_once(address, executor, weights):
    wait_until(lambda: executor.memory_in_use() == 0)
    values = np.arange(300_000.0)
    with deviced.connect(address) as first:
        theirs = first.get_executor("cpu:0")
        negate = theirs.get_or_create_primitive(deviced.Op("negative", values))
        theirs.container(weights.name).update({"w": values, "négatif": negate})
        first.primitive_cache.clear()
    held = [weights.get("w") for _ in range(3)]
    assert executor.memory_in_use() == values.nbytes
    assert weights.keys() == ["négatif", "w"]
    result = executor.create_stream().run(weights.get("négatif"), held[0])
    np.testing.assert_array_equal(np.asarray(result), -values)


def test_put_keeps_the_first_and_update_replaces(weights):
    weights.put("w", [1])
    held = weights.get("w")
    with pytest.raises(deviced.AlreadyExists, match="already has 'w'"):
        weights.put("w", [2])
    assert np.asarray(weights.get("w")) == [1]
    weights.update({"w": [3]})
    assert (np.asarray(held), np.asarray(weights.get("w"))) == ([1], [3])


async def test_update_stores_only_complete_arrays_and_all_or_none(aio_executor):
    weights, stream = aio_executor.container("weights"), aio_executor.create_stream()
    gate = Gate(stream)
    updating = asyncio.create_task(weights.update({"a": [1], "b": gate.array}))
    for _ in range(3):
        assert await weights.keys() == []
    await gate.open()
    await updating
    with pytest.raises(deviced.InvalidArgument, match="out of bounds"):
        await weights.update({"c": [1], "d": fail(stream)})
    with pytest.raises(deviced.InvalidArgument, match="not a resource name"):
        await weights.update({"c": [1], "_d": [1]})
    assert await weights.keys() == ["a", "b"]


def test_delete_leaves_the_container_and_frees_after_the_last_holder(client, executor, weights):
    wait_until(lambda: executor.memory_in_use() == 0)
    weights.put("w", np.ones(10))
    held = weights.get("w")
    weights.delete("w")
    for missing in (weights.get, weights.delete, executor.container("absent").get):
        with pytest.raises(deviced.NotFound, match="has no 'w'"):
            missing("w")
    assert [(each.name, each.resources) for each in client.list_containers()] == [(weights.name, 0)]
    assert np.asarray(held).sum() == 10
    del held
    assert executor.memory_in_use() == 0


def test_clearing_reaches_every_device_and_only_the_containers_named(client):
    for device in ("cpu:0", "cpu:1"):
        for name in ("", "a", "b"):
            client.get_or_create_executor(device).container(name).put("x", [1])

    def remaining():
        return [each.name for each in client.list_containers()]

    client.clear_containers(["a", "absent", "not a name!"])
    assert remaining() == ["b", "localhost"] * 2
    client.clear_containers()
    assert remaining() == ["b", "b"]


@pytest.mark.parametrize(
    ("container", "name"),
    [("-a", "w"), ("a b", "w"), ("é", "w"), ("a", "_w"), ("a", ""), ("a", "w" * 1025), ("a", 3)],
)
def test_bad_names_are_refused(executor, container, name):
    with pytest.raises(deviced.InvalidArgument, match="name"):
        executor.container(container).put(name, [1])


def test_keys_come_in_pages(stream, weights):
    names = [f"layer.{each}" for each in range(2500)]
    weights.update(dict.fromkeys(names, stream.upload([1])))
    assert weights.keys() == sorted(names)


@pytest.fixture
async def rivals(address, client):
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(deviced.aio.connect(address)) for _ in range(8)]
        yield [(await each.get_or_create_executor("cpu:0")).container("race") for each in clients]


async def test_racing_clients_load_once_and_a_loader_may_use_other_keys(rivals):
    loads = []

    async def load():
        loads.append(await rivals[0].get_or_create("other", lambda: [0]))
        return np.arange(5)

    found = await asyncio.gather(*(each.get_or_create("w", load) for each in rivals))
    assert (len(loads), [each.shape for each in found]) == (1, [(5,)] * 8)


async def test_a_waiter_takes_over_from_a_loader_that_fails(rivals):
    attempts = []

    def load():
        attempts.append(None)
        return [1] if len(attempts) == 3 else 1 / 0

    racing = (each.get_or_create("w", load) for each in rivals)
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    assert (
        sorted(type(each).__name__ for each in outcomes)
        == ["Array"] * 6 + ["ZeroDivisionError"] * 2
    )
    assert len(attempts) == 3


async def test_a_waiter_takes_over_from_a_loader_that_is_killed(address, rivals):
    code = "executor.container('race').get_or_create('w', lambda: print('loading') or input())"
    with started(*script(address, code)) as loader:
        waiting = asyncio.create_task(rivals[0].get_or_create("w", lambda: [1, 2]))
        with pytest.raises(deviced.DeadlineExceeded):  # A waiter that leaves disturbs nobody.
            await rivals[1].get_or_create("w", lambda: [0], timeout=0.2)
        assert not waiting.done()
        loader.kill()
        assert (await waiting).shape == (2,)


async def test_waiters_hear_when_the_executor_dies(own_address):
    async with deviced.aio.connect(own_address) as client:
        executor = await client.get_or_create_executor("cpu:0")
        loading = asyncio.Event()

        async def load():
            loading.set()
            await asyncio.Future()

        loader = asyncio.create_task(executor.container().get_or_create("w", load))
        await loading.wait()
        waiter = asyncio.create_task(executor.container().get_or_create("w", load))
        await executor.stats()
        os.kill(executor.pid, signal.SIGKILL)
        with pytest.raises(deviced.DeviceLost):
            await waiter
        loader.cancel()


async def test_evicting_a_stuck_loader_lets_a_waiter_take_over(address, client, rivals):
    code = "executor.container('race').get_or_create('w', lambda: print(client.id) or input())"
    with started(*script(address, code)) as loader:
        client.evict_client(int(loader.first_line))
        assert (await rivals[0].get_or_create("w", lambda: [1, 2])).shape == (2,)
