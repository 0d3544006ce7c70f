import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import deviced
from support.work import Gate, fail


async def test_a_parent_sees_what_its_sub_stream_wrote(aio_executor):
    x = np.arange(1025, dtype=np.float32)
    async with aio_executor.create_stream("main", "highest") as stream:
        async with stream.sub_stream() as sub:
            assert (sub.name, sub.priority) == ("Sub-stream of main", "highest")
            doubled = sub.run("multiply", x, 2)
        np.testing.assert_array_equal(await stream.download(doubled), 2 * x)


def test_a_returned_sub_stream_is_lent_again_under_a_new_handle(stream):
    first = stream.create_sub_stream()
    first.name = "mine"
    stream.return_sub_stream(first)
    second = stream.create_sub_stream()
    assert (second.id, second.name) == (first.id, "mine")
    for stale in (lambda: stream.return_sub_stream(first), lambda: first.run("add", 1, 2)):
        with pytest.raises(deviced.FailedPrecondition, match="returned"):
            stale()
    second.sync()


def test_only_the_lender_takes_a_sub_stream_back(executor, stream):
    child = stream.create_sub_stream()
    for stranger in (executor.create_stream(), child.create_sub_stream(), stream):
        with pytest.raises(deviced.InvalidArgument, match="was not lent by"):
            stream.return_sub_stream(stranger)


def test_failure_spreads_neither_way(executor, stream):
    with stream.sub_stream() as sub:
        fail(sub)
    stream.sync()
    fail(stream)
    with stream.sub_stream() as sub:
        assert sub.download(sub.run("add", 1, 2)) == 3


def test_closing_the_owner_ends_its_sub_streams(executor, stream):
    before = executor.stats().streams
    child = stream.create_sub_stream()
    grandchild = child.create_sub_stream()
    stream.close()
    with pytest.raises(deviced.FailedPrecondition):
        grandchild.sync()
    assert executor.stats().streams == before - 1


def test_a_dropped_loan_goes_back_and_the_pool_is_bounded(stream):
    first = {each.id for each in [stream.create_sub_stream() for _ in range(100)]}
    second = {each.id for each in [stream.create_sub_stream() for _ in range(100)]}
    assert len(first & second) == 64


def test_the_pool_follows_its_model(executor):
    picks = st.integers(0, 100)

    class Pool(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.owner = executor.create_stream()
            self.born, self.lent, self.failed = [], {}, set()
            self.gates = {}  # By id: the gate, the end of its work, and whether that work fails.

        def pick(self, among, pick):
            return sorted(among)[pick % len(among)]

        @rule()
        def borrow(self):
            unfit = self.lent.keys() | self.failed | self.gates.keys()
            expected = next((each for each in self.born if each not in unfit), None)
            sub = self.owner.create_sub_stream()
            if expected is None:
                assert sub.id not in self.born
                self.born.append(sub.id)
            else:
                assert sub.id == expected
            sub.sync()
            self.lent[sub.id] = sub

        @precondition(lambda self: self.lent)
        @rule(pick=picks)
        def give_back(self, pick):
            self.owner.return_sub_stream(self.lent.pop(self.pick(self.lent, pick)))

        @precondition(lambda self: self.lent.keys() - self.failed - self.gates.keys())
        @rule(pick=picks, fails=st.booleans())
        def queue_work(self, pick, fails):
            sub = self.lent[self.pick(self.lent.keys() - self.failed - self.gates.keys(), pick)]
            gate = Gate(sub)
            if fails:
                fail(sub)
            self.gates[sub.id] = gate, sub.record(), fails

        @precondition(lambda self: self.gates)
        @rule(pick=picks)
        def finish_work(self, pick):
            gate, end, fails = self.gates.pop(chosen := self.pick(self.gates, pick))
            gate.open()
            if fails:
                self.failed.add(chosen)
                with pytest.raises(deviced.InvalidArgument):
                    end.sync()
            else:
                end.sync()

        @invariant()
        def only_the_failed_are_not_ok(self):
            assert self.owner.ok()
            assert all(sub.ok() == (sub.id not in self.failed) for sub in self.lent.values())

    run_state_machine_as_test(Pool, settings=settings(max_examples=40, stateful_step_count=40))
