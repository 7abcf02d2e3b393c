"""Traces a kernel's body, plans its memory, and runs it on the contents of its tables."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from qjax.backends.gpu.simt.geometry import Geometry
from qjax.backends.gpu.simt.interpreter import Kernel, iterate_accesses
from qjax.backends.gpu.simt.language import Table, ThreadGroup
from qjax.backends.gpu.simt.memory import Buffer, MemoryPlan, Placement, Usage, collect_usage

# Runs a kernel on its read-only buffers, and returns `Buffer.STATE`.
Execute = Callable[[Kernel, dict[Buffer, Array]], Array]


def build_kernel(
    body: Callable[[ThreadGroup], None], geometry: Geometry, run_count: int, shared_bytes: int
) -> Kernel:
    """Trace `body` between the copies that fill and empty shared memory."""
    group = ThreadGroup(geometry.group_size)
    traced_body = _trace_thread(lambda: body(group))
    usages = collect_usage(iterate_accesses(traced_body.jaxpr))
    memory = MemoryPlan.from_usage(usages, geometry, shared_bytes)
    shared_end, state_end = memory.word_counts[Buffer.SHARED], memory.word_counts[Buffer.STATE]
    views: dict[Table, Placement] = {}

    def copy_words(source: Buffer, target: Buffer, first: int, end: int) -> None:
        old, new = Table((end - first,), np.int32), Table((end - first,), np.int32)
        views[old] = Placement(old, Usage(is_written=source is Buffer.SHARED), source, first)
        views[new] = Placement(new, Usage(is_written=True), target, first)
        group.loop_owned(end - first, lambda word: new.__setitem__(word, old[word]))

    def copy_inputs() -> None:
        copy_words(Buffer.INITIAL, Buffer.SHARED, 0, shared_end)
        copy_words(Buffer.INITIAL, Buffer.STATE, shared_end, state_end)
        group.barrier()

    def copy_outputs() -> None:
        group.barrier()
        copy_words(Buffer.SHARED, Buffer.STATE, 0, shared_end)

    phases = [_trace_thread(copy_inputs), traced_body, _trace_thread(copy_outputs)]
    padded_run_count = geometry.runs_per_block * math.ceil(run_count / geometry.runs_per_block)
    return Kernel(phases, geometry, memory, memory.placements | views, padded_run_count)


def _trace_thread(function: Callable[[], None]) -> Any:
    with jax.enable_x64(False), jax.disable_jit(False):
        return jax.make_jaxpr(function)()


def launch_kernel(
    kernel: Kernel, contents: Mapping[Table, Array], run_count: int, execute: Execute
) -> dict[Table, Array]:
    """Return `contents`, with the tables that the kernel writes. Runs are on the last axis."""
    state = execute(kernel, kernel.memory.pack_inputs(contents, kernel.run_count))[:run_count]
    placements = kernel.memory.placements.values()
    return {**contents, **{x.table: x.unpack(state) for x in placements if x.usage.is_written}}
