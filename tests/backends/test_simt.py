"""The threads of a kernel, in the emulator: their results, their memory, and their faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_array_equal

from qjax.backends.gpu.launch import WARPGROUP
from qjax.backends.gpu.simt import emulation, launching
from qjax.backends.gpu.simt.faults import Fault
from qjax.backends.gpu.simt.geometry import WARP, Geometry
from qjax.backends.gpu.simt.language import Table, run_if
from qjax.backends.gpu.simt.memory import WORD_BYTES, Buffer, MemoryPlan, Placement, Usage


def count_collatz_steps(number):
    return (
        0 if number == 1 else 1 + count_collatz_steps(3 * number + 1 if number % 2 else number // 2)
    )


def test_threads_follow_their_own_loops_and_branches():
    numbers = np.arange(1, 7 * 45 + 1, dtype=np.int32).reshape(7, 45)  # 45 runs take two blocks
    inputs, total = Table((7,), np.int32), Table((), np.int32)

    def add_steps(index):
        def advance(carry):
            number, count = carry
            return lax.cond(number % 2 == 1, lambda: 3 * number + 1, lambda: number // 2), count + 1

        _, count = lax.while_loop(lambda carry: carry[0] > 1, advance, (inputs[index], 0))
        total.add_atomically((), count)

    kernel = launching.build_kernel(lambda x: x.loop_owned(7, add_steps), Geometry(3), 45, 2**16)
    execute = emulation.execute_in_emulator
    actual = jax.jit(lambda x: launching.launch_kernel(kernel, {inputs: x}, 45, execute)[total])(
        numbers
    )
    assert_array_equal(actual, np.vectorize(count_collatz_steps)(numbers).sum(0))


def access_table(group, table, case):
    """Run one of `EXPECTED_FAULTS`, with a table that has one entry for each thread."""
    lane, neighbour = group.lane, (group.lane + 1) % group.size

    def store(index):
        table[index] = 1

    def load_next():
        table[lane + 1]

    first_actions = {"store": lambda: store(lane), "load": lambda: table[lane]}
    first_actions |= {"add": lambda: table.add_atomically((lane,), 1)}
    actions = {
        "barrier": group.barrier,
        "partial barrier": lambda: run_if(lane == 0, group.barrier),
        "load neighbour": lambda: table[neighbour],
        "store neighbour": lambda: store(neighbour),
        "add neighbour": lambda: table.add_atomically((neighbour,), 1),
        "load next": load_next,
        "store previous": lambda: run_if(lane == 0, lambda: store(lane - 1)),
        "guarded load next": lambda: run_if(lane + 1 < group.size, load_next),
    }
    for name in case.split(", "):
        (first_actions | actions)[name]()


EXPECTED_FAULTS = {
    "store, load": Fault(0),
    "load, load neighbour": Fault(0),
    "add, add neighbour": Fault(0),
    "store, barrier, load neighbour": Fault(0),
    "guarded load next": Fault(0),
    "store, load neighbour": Fault.DATA_RACE,
    "load, store neighbour": Fault.DATA_RACE,
    "store, store neighbour": Fault.DATA_RACE,
    "add, load neighbour": Fault.DATA_RACE,
    "load next": Fault.OUT_OF_BOUNDS,
    "store previous": Fault.OUT_OF_BOUNDS,
    "partial barrier": Fault.DIVERGENT_BARRIER,
}


def test_emulator_reports_each_fault():
    """Run k takes case k."""
    case_number, table = Table((), np.int32, is_cold=True), Table((64,), np.int32)

    def run_case(group):
        for number, case in enumerate(EXPECTED_FAULTS):
            run_if(case_number[()] == number, lambda case=case: access_table(group, table, case))

    kernel = launching.build_kernel(run_case, Geometry(64), len(EXPECTED_FAULTS), 2**16)
    inputs = kernel.memory.pack_inputs(
        {case_number: jnp.arange(kernel.run_count)}, kernel.run_count
    )
    _, faults = jax.jit(lambda: emulation.emulate_kernel(kernel, inputs))()
    actual = [Fault(int(x)) for x in np.bitwise_or.reduce(np.asarray(faults), 1)]
    assert dict(zip(EXPECTED_FAULTS, actual, strict=True)) == EXPECTED_FAULTS


def test_execute_in_emulator_raises_on_fault():
    table = Table((), np.int32)
    kernel = launching.build_kernel(lambda x: table.__setitem__((), x.lane), Geometry(2), 1, 0)
    launch = jax.jit(
        lambda: launching.launch_kernel(kernel, {}, 1, emulation.execute_in_emulator)[table]
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_RACE"):
        launch().block_until_ready()


def test_geometry_gives_each_lane_of_each_run_one_thread():
    threads = np.arange(WARPGROUP)
    for geometry in {Geometry.from_parallelism(size) for size in (1, 3, 8, 17, 32, 33, 65, 3000)}:
        run, lane, is_used = jax.device_get(jax.jit(jax.vmap(geometry.locate_thread))(threads))
        expected = np.ndindex(geometry.runs_per_block, geometry.group_size)
        assert list(zip(run[is_used], lane[is_used], strict=True)) == list(expected)
        assert_array_equal(
            (threads // geometry.team_size)[is_used], run[is_used] // geometry.runs_per_team
        )


@given(
    sizes=st.lists(st.integers(1, 3000), min_size=1, max_size=8),
    parallelism=st.integers(1, 200),
    shared_bytes=st.integers(0, 227 * 2**10),
)
def test_memory_plan_fits_shared_memory_without_overlaps(sizes, parallelism, shared_bytes):
    geometry = Geometry.from_parallelism(parallelism)
    usages = {Table((size,), np.float32): Usage(is_written=True) for size in sizes}
    plan = MemoryPlan.from_usage(usages, geometry, shared_bytes)
    run_bytes = WORD_BYTES * geometry.runs_per_block
    assert run_bytes * plan.get_shared_stride(geometry) <= shared_bytes
    words = [x.offset + k for x in plan.placements.values() for k in range(len(x.table))]
    assert len(set(words)) == sum(sizes)
    for placement in plan.placements.values():
        if placement.buffer is not Buffer.SHARED:
            needed = plan.word_counts[Buffer.SHARED] + placement.word_count + WARP
            assert run_bytes * needed > shared_bytes


@pytest.mark.parametrize("vector_axis", [None, 0, 1, 2])
def test_placement_packs_each_entry_at_its_address(vector_axis):
    array = np.random.default_rng(0).random((5, 6, 3, 2), np.float32)  # the last axis holds runs
    placement = Placement(Table(array.shape[:-1], np.float32), Usage(vector_axis))
    words = jax.jit(placement.pack)(array)
    indices = np.indices(array.shape[:-1], np.int32)
    dynamic, static = placement.compute_address(indices, lambda p, x, y: p.bind(x, np.int32(y)))
    assert_array_equal(np.asarray(words).view(np.float32).T[dynamic + static], array)
    assert placement.compute_address([4, 5, 2], None) == (None, dynamic[4, 5, 2] + static)
    assert_array_equal(jax.jit(placement.unpack)(words), array)
