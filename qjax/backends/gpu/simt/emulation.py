"""Runs a kernel's threads in lockstep, as plain JAX.

A value is an array over all threads, and control flow is a mask.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from qjax.backends.gpu.launch import WARPGROUP
from qjax.backends.gpu.simt.faults import AccessKind, Detector, Fault, LoggedAccess
from qjax.backends.gpu.simt.interpreter import Address, Interpreter, Kernel
from qjax.backends.gpu.simt.memory import Buffer
from qjax.backends.xla.arrays import fusion

UNINITIALIZED = 0x7FC0DEAD  # a NaN, and too large for an index
SLICES = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
ENTRIES = lax.ScatterDimensionNumbers((), (0,), (0,))


class _State(NamedTuple):
    words: Array  # for each run, `Buffer.STATE` and then `Buffer.SHARED`
    detector: Detector


class _Emulator:
    def __init__(self, kernel: Kernel, inputs: dict[Buffer, Array]) -> None:
        geometry, sizes = kernel.geometry, kernel.memory.word_counts
        with jax.ensure_compile_time_eval():
            locations = jax.vmap(geometry.locate_thread)(jnp.arange(WARPGROUP, dtype=np.int32))
        run, lane, is_used = jax.device_get(locations)
        first_runs = np.arange(0, kernel.run_count, geometry.runs_per_block, dtype=np.int32)
        runs = (first_runs[:, None] + run[is_used]).ravel()
        self.lanes, self.team_size = (
            np.tile(lane[is_used], len(first_runs)),
            geometry.used_team_size,
        )
        self.inputs = {buffer: words.ravel() for buffer, words in inputs.items()}
        row_size = sizes[Buffer.STATE] + sizes[Buffer.SHARED]
        rows = {buffer: runs % len(words) * sizes[buffer] for buffer, words in inputs.items()}
        rows[Buffer.STATE] = runs * row_size
        rows[Buffer.SHARED] = runs * row_size + sizes[Buffer.STATE]
        self.rows = {buffer: jnp.asarray(first_words) for buffer, first_words in rows.items()}
        self.mask = jnp.ones(len(runs), bool)
        self.state = _State(
            words=jnp.full(kernel.run_count * row_size, UNINITIALIZED, np.int32),
            detector=Detector.from_sizes(kernel.run_count * row_size, len(runs)),
        )
        # Straight-line code shares its checks and repeated loads, which halves the time to compile.
        self.loaded: dict[tuple[object, ...], tuple[list[Array], object]] = {}
        self.unchecked: list[LoggedAccess] = []
        self.bounds: dict[tuple[int, int, int], tuple[Array | int, int, Array]] = {}

    def check_accesses(self) -> None:
        detector = self.state.detector
        if self.unchecked:
            detector = detector.check_races(self.unchecked, self.lanes)
        for index, length, mask in self.bounds.values():
            is_outside = jnp.asarray(index).astype(np.uint32) >= length
            detector = detector.report(Fault.OUT_OF_BOUNDS, mask & is_outside)
        self.state = self.state._replace(detector=detector)
        self.loaded, self.unchecked, self.bounds = {}, [], {}

    def make_constant(self, value: np.ndarray) -> Array:
        return lax.full(self.lanes.shape, value, value.dtype)

    def apply(
        self,
        primitive: core.Primitive,
        operands: list[Array],
        dtypes: Sequence[np.dtype],
        **params: Any,
    ) -> Array:
        return primitive.bind(*operands, **params)

    def round_once(self, value: Array) -> Array:
        return fusion.add_fusion_barrier(value)

    def loop(
        self,
        condition: Callable[[list[Array]], Array],
        body: Callable[[list[Array]], list[Array]],
        initial: list[Array],
    ) -> list[Array]:
        type Carry = tuple[Array, list[Array], _State]

        def iterate(carry: Carry) -> Carry:
            self.mask, old, self.state = carry
            new = self._select_active(body(old), old)
            mask = self.mask & condition(new)
            self.check_accesses()
            return mask, new, self.state

        outer_mask, self.mask = self.mask, self.mask & condition(initial)
        self.check_accesses()
        carry = lax.while_loop(lambda x: x[0].any(), iterate, (self.mask, initial, self.state))
        self.mask, self.state = outer_mask, carry[2]
        return carry[1]

    def branch(
        self,
        condition: Array,
        branches: Sequence[Callable[[], list[Array]]],
        dtypes: list[np.dtype],
    ) -> list[Array]:
        outer_mask, (run_false, run_true) = self.mask, branches
        self.mask = outer_mask & (condition == 0)
        otherwise = run_false()
        self.mask = outer_mask & (condition != 0)
        results = self._select_active(run_true(), otherwise)
        self.mask = outer_mask
        return results

    def _select_active(self, new: list[Array], old: list[Array]) -> list[Array]:
        return [lax.select(self.mask, *pair) for pair in zip(new, old, strict=True)]

    def load(self, address: Address[Array]) -> list[Array]:
        access = address.access
        key = access, id(self.mask), *(id(x) for x in address.indices if not isinstance(x, int))
        if key not in self.loaded:
            source = self.inputs.get(address.placement.buffer, self.state.words)
            indices = self._record_access(address, AccessKind.LOAD)
            words = lax.gather(source, indices, SLICES, (access.width,), mode="clip")
            values = jnp.unstack(lax.bitcast_convert_type(words, access.table.word_dtype), axis=1)
            self.loaded[key] = list(values), (address, self.mask)  # which keeps those ids in use
        return self.loaded[key][0]

    def store(self, address: Address[Array], value: Array) -> None:
        self._write(lax.scatter, address, AccessKind.STORE, value)

    def atomic_add(self, address: Address[Array], value: Array) -> None:
        self._write(lax.scatter_add, address, AccessKind.ATOMIC, value)

    def _write(
        self, scatter: Callable[..., Array], address: Address[Array], kind: AccessKind, value: Array
    ) -> None:
        indices = jnp.where(self.mask[:, None], self._record_access(address, kind), -1)
        word = lax.bitcast_convert_type(value, np.int32)
        words = scatter(self.state.words, indices, word, ENTRIES, mode="drop")
        self.state, self.loaded = self.state._replace(words=words), {}

    def _record_access(self, address: Address[Array], kind: AccessKind) -> Array:
        """Return each thread's first word, `[thread, 1]`."""
        for index, length in zip(address.indices, address.access.table.shape, strict=True):
            if not (isinstance(index, int) and 0 <= index < length):
                self.bounds[id(index), length, id(self.mask)] = index, length, self.mask
        words = self.rows[address.placement.buffer] + address.static
        words = lax.expand_dims(words if address.dynamic is None else words + address.dynamic, [1])
        if address.placement.usage.is_written:
            self.unchecked.append(LoggedAccess(words, self.mask, address.access.width, kind))
        return words

    def get_lane(self) -> Array:
        return jnp.asarray(self.lanes)

    def barrier(self) -> None:
        self.check_accesses()
        detector = self._check_convergence()
        detector = detector._replace(barrier_counts=detector.barrier_counts + self.mask)
        self.state = self.state._replace(detector=detector)

    def vote_any(self, condition: Array) -> Array:
        self.state = self.state._replace(detector=self._check_convergence())
        return self._is_any_in_team(condition)

    def _check_convergence(self) -> Detector:
        is_divergent = self.mask & self._is_any_in_team(~self.mask)
        return self.state.detector.report(Fault.DIVERGENT_BARRIER, is_divergent)

    def _is_any_in_team(self, condition: Array) -> Array:
        return jnp.repeat(condition.reshape(-1, self.team_size).any(1), self.team_size)


def emulate_kernel(kernel: Kernel, inputs: dict[Buffer, Array]) -> tuple[Array, Array]:
    """Return `Buffer.STATE`, and the `Fault`s of each run's threads `[run, lane]`."""
    with jax.enable_x64(False):
        emulator = _Emulator(kernel, inputs)
        for phase in kernel.phases:
            Interpreter(emulator, kernel.placements).run(phase)
        emulator.check_accesses()
    words, detector = emulator.state
    state = words.reshape(kernel.run_count, -1)[:, : kernel.memory.word_counts[Buffer.STATE]]
    return state, detector.faults.reshape(kernel.run_count, -1)


def execute_in_emulator(kernel: Kernel, inputs: dict[Buffer, Array]) -> Array:
    state, faults = emulate_kernel(kernel, inputs)
    jax.debug.callback(_raise_on_fault, faults)
    return state


def _raise_on_fault(faults: np.ndarray) -> None:
    if fault := Fault(int(np.bitwise_or.reduce(np.ravel(faults)))):
        raise RuntimeError(f"the emulated kernel has a fault, which is a bug in qjax: {fault.name}")
