"""The scheduler and the allocator, which need no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtq import TrtqError
from trtq.core.contract import RESERVED, Contract, Pool, room_for
from trtq.runtime.allocator import Allocator
from trtq.runtime.scheduler import Job, QueueFull, Scheduler

BYTES = {"page_table": 2 * 32 * 8, "page_table_w40": 32 * 8, "slots": 4 * 100}  # of an entry
CONTRACT = Contract(
    **{"dtype": "float32", "vocab_size": 9, "page_size": 32, "weights": [], "products": []},
    **{"max_batch_size": 4, "max_seq_len": 300, "max_chunk": 64, "max_prefill_batch": 3},
    pools=[
        Pool(
            name="a", role="kv_cache", dtype="fp8", row=[8], table="page_table", inputs=["k", "v"]
        ),
        Pool(
            name="b",
            role="kv_cache",
            dtype="fp8",
            row=[8],
            table="page_table_w40",
            window=40,
            inputs=["w"],
        ),
        Pool(name="c", role="state", dtype="float32", row=[100], table="slots", inputs=["s"]),
    ],
)
LENGTHS = st.one_of(st.integers(1, 6), st.integers(1, 320))
ACTIONS = st.one_of(
    st.tuples(st.just("add"), LENGTHS, LENGTHS),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("step"), st.integers(1, 9)),
)


def step(scheduler, allocator, fed):
    """What a runner would do, with every rule of a step checked."""
    rows = scheduler.plan()
    assert bool(rows) == bool(scheduler.running or scheduler.waiting)
    width = max((len(tokens) for _, tokens in rows), default=1)
    assert width <= CONTRACT.max_chunk
    assert len(rows) <= (CONTRACT.max_batch_size if width == 1 else CONTRACT.max_prefill_batch)
    for table, size in allocator.sizes.items():
        held = [entry for job in scheduler.running for entry in job.lease.entries[table]]
        assert len(held) == len(set(held)) == allocator.in_use()[table]
        assert all(RESERVED <= entry < RESERVED + size for entry in held)
    for job, tokens in rows:
        job.lease.position += len(tokens)
        assert job.lease.position <= job.lease.capacity
        fed.setdefault(job, []).extend(tokens)
        if not job.prompt_left:
            job.tokens.append(-len(job.tokens))
            if len(job.tokens) == job.max_tokens:
                scheduler.remove(job)


@settings(max_examples=200)
@given(st.lists(ACTIONS, max_size=40), st.integers(4000, 30000), st.integers(0, 8))
def test_every_job_is_finished_in_turn_and_nothing_leaks(actions, budget, max_queue):
    allocator = Allocator(CONTRACT, room_for(CONTRACT, 4, budget))
    scheduler, jobs, cancelled, fed = Scheduler(allocator, max_queue), [], set(), {}
    for action, *numbers in actions:
        if action == "add":
            job = Job(list(range(numbers[0])), numbers[1])
            try:
                scheduler.add(job)
                jobs.append(job)
            except QueueFull:
                assert len(scheduler.waiting) >= max_queue
            except TrtqError:
                assert numbers[0] >= allocator.longest
        elif action == "cancel" and jobs:
            cancelled.add(jobs[numbers[0] % len(jobs)])
            scheduler.remove(jobs[numbers[0] % len(jobs)])
        elif action == "step":
            for _ in range(numbers[0]):
                step(scheduler, allocator, fed)
        assert len(scheduler.waiting) <= max_queue
        live = [*scheduler.running, *scheduler.waiting]
        assert live == [job for job in jobs if job in live]  # nobody is overtaken

    for _ in range(sum(job.max_tokens + 5 for job in jobs)):
        step(scheduler, allocator, fed)
    for job in set(jobs) - cancelled:
        assert len(job.tokens) == job.max_tokens
        assert fed[job] == job.prompt + job.tokens[:-1]
    assert not any(allocator.in_use().values())


def test_a_long_request_is_served_under_an_endless_stream_of_short_ones():
    allocator = Allocator(CONTRACT, {"page_table": 10, "page_table_w40": 8, "slots": 4})
    scheduler, long = Scheduler(allocator, 999), Job([0] * 280, 20)
    for index in range(60):
        scheduler.add(long if index == 9 else Job([0] * 3, 3))
        step(scheduler, allocator, {})
    assert len(long.tokens) == 20


def test_decoding_goes_on_while_a_long_prompt_is_fed():
    allocator = Allocator(CONTRACT, room_for(CONTRACT, 4))
    scheduler, short = Scheduler(allocator, 9), Job([0], 50)
    scheduler.add(short)
    step(scheduler, allocator, {})
    scheduler.add(Job([0] * 299, 1))
    for _ in range(8):
        step(scheduler, allocator, {})
    assert len(short.tokens) == 5


@given(st.integers(0, 40000))
def test_the_pools_fit_their_budget(budget):
    least = (RESERVED + 1) * sum(BYTES.values()) + BYTES["page_table_w40"]
    if budget < least:
        with pytest.raises(TrtqError, match="The caches need at least"):
            room_for(CONTRACT, 4, budget)
        return
    sizes, full = room_for(CONTRACT, 4, budget), room_for(CONTRACT, 4)
    assert sum((RESERVED + sizes[table]) * size for table, size in BYTES.items()) <= budget
    assert all(0 < sizes[table] <= full[table] for table in BYTES)
