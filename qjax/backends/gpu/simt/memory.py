"""Assigns a kernel's tables to shared and global memory, and converts arrays to and from that."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from qjax.backends.gpu.simt.geometry import WARP, Geometry
from qjax.backends.gpu.simt.language import VECTOR_WIDTH, Access, Table

WORD_BYTES = 4


class Buffer(Enum):
    """An array `[run, word]`."""

    COMMON = auto()  # read-only, with one row for all runs
    CONSTANTS = auto()  # read-only
    INITIAL = auto()  # read-only: the first contents of `SHARED`, then those of the rest of `STATE`
    STATE = auto()  # the output, which is laid out like `INITIAL`
    SHARED = auto()


class Usage(NamedTuple):
    vector_axis: int | None = None
    is_written: bool = False


class Placement(NamedTuple):
    """A table is row-major, but for a `vector_axis`, whose innermost 4 entries are adjacent."""

    table: Table
    usage: Usage
    buffer: Buffer = Buffer.STATE
    offset: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape, axis = self.table.shape, self.usage.vector_axis
        if axis is None:
            return shape
        vector_count = math.ceil(shape[axis] / VECTOR_WIDTH)
        return *shape[:axis], vector_count, *shape[axis + 1 :], VECTOR_WIDTH

    @property
    def word_count(self) -> int:
        """The size, with the padding that keeps the next table aligned."""
        size = math.prod(self.stored_shape)
        return size + -size % VECTOR_WIDTH

    def compute_address[V](
        self, indices: Sequence[V | int], apply: Callable[[core.Primitive, V, V | int], V]
    ) -> tuple[V | None, int]:
        """Return a word's address in its run's row, as a dynamic part and a static one."""
        axis, stored_indices = self.usage.vector_axis, list(indices)
        if axis is not None and axis < len(indices) - 1:
            if isinstance(index := indices[axis], int):
                stored_indices[axis], offset = divmod(index, VECTOR_WIDTH)
                stored_indices.append(offset)
            else:
                shift = VECTOR_WIDTH.bit_length() - 1
                stored_indices[axis] = apply(lax.shift_right_arithmetic_p, index, shift)
                stored_indices.append(apply(lax.and_p, index, VECTOR_WIDTH - 1))
        elif axis is not None:  # the last two stored axes are one
            stored_indices.insert(axis, 0)
        dynamic, static, stride = None, self.offset, 1
        for index, length in zip(stored_indices[::-1], self.stored_shape[::-1], strict=True):
            if isinstance(index, int):
                static += index * stride
            else:
                term = index if stride == 1 else apply(lax.mul_p, index, stride)
                dynamic = term if dynamic is None else apply(lax.add_p, dynamic, term)
            stride *= length
        return dynamic, static

    def pack(self, array: Array) -> Array:
        """Convert `[*shape, run]` to `int32[run, word]`."""
        array, run_count = jnp.moveaxis(array, -1, 0), array.shape[-1]
        array = lax.bitcast_convert_type(array.astype(self.table.word_dtype), np.int32)
        if (axis := self.usage.vector_axis) is not None:
            array = _pad_axis(array, axis + 1, self.stored_shape[axis] * VECTOR_WIDTH)
            shape = *array.shape[: axis + 1], -1, VECTOR_WIDTH, *array.shape[axis + 2 :]
            array = jnp.moveaxis(array.reshape(shape), axis + 2, -1)
        return _pad_axis(array.reshape(run_count, -1), 1, self.word_count)

    def unpack(self, state: Array) -> Array:
        """Read the table from the output buffer, as `[*shape, run]`."""
        shape = self.table.shape
        words = state[:, self.offset : self.offset + math.prod(self.stored_shape)]
        array = words.reshape(len(state), *self.stored_shape)
        if (axis := self.usage.vector_axis) is not None:
            array = lax.collapse(jnp.moveaxis(array, -1, axis + 2), axis + 1, axis + 3)
            array = lax.slice_in_dim(array, 0, shape[axis], axis=axis + 1)
        array = lax.bitcast_convert_type(array, self.table.word_dtype)
        return jnp.moveaxis(array, 0, -1).astype(self.table.dtype)


def _pad_axis(array: Array, axis: int, length: int) -> Array:
    return jnp.pad(array, [(0, (length - n) * (k == axis)) for k, n in enumerate(array.shape)])


def collect_usage(accesses: Iterable[tuple[Access, bool]]) -> dict[Table, Usage]:
    """Summarise accesses, each with whether it writes, by table."""
    usages: dict[Table, Usage] = {}
    for (table, _, vector_axis), is_write in accesses:
        old = usages.get(table, Usage())
        if vector_axis is None:
            vector_axis = old.vector_axis
        assert old.vector_axis in (None, vector_axis)
        usages[table] = Usage(vector_axis, old.is_written or is_write)
    return usages


@dataclass(frozen=True)
class MemoryPlan:
    placements: dict[Table, Placement]
    word_counts: dict[Buffer, int]  # of one row

    @classmethod
    def from_usage(
        cls, usages: Mapping[Table, Usage], geometry: Geometry, shared_bytes: int
    ) -> "MemoryPlan":
        """Fill a block's `shared_bytes` with the smallest tables, whose words are used the most."""
        capacity = shared_bytes // (WORD_BYTES * geometry.runs_per_block) - WARP  # for the stride
        placements, ends = dict[Table, Placement](), dict.fromkeys(Buffer, 0)

        def append_table(placement: Placement, buffer: Buffer) -> None:
            placements[placement.table] = placement._replace(buffer=buffer, offset=ends[buffer])
            ends[buffer] += placement.word_count

        by_size = sorted(map(Placement, usages, usages.values()), key=lambda x: x.word_count)
        for placement in by_size:
            is_hot = not (placement.table.is_common or placement.table.is_cold)
            if is_hot and ends[Buffer.SHARED] + placement.word_count <= capacity:
                append_table(placement, Buffer.SHARED)
        ends[Buffer.STATE] = ends[Buffer.SHARED]
        for placement in by_size:
            if placement.table not in placements:
                read_only = Buffer.COMMON if placement.table.is_common else Buffer.CONSTANTS
                append_table(placement, Buffer.STATE if placement.usage.is_written else read_only)
        ends[Buffer.INITIAL] = ends[Buffer.STATE]
        return cls(placements, ends)

    def get_shared_stride(self, geometry: Geometry) -> int:
        """Pad a run's shared memory, so that the runs of a warp use different banks."""
        size = self.word_counts[Buffer.SHARED]
        return size + (VECTOR_WIDTH * (geometry.group_size | 1) - size) % WARP if size else 0

    def pack_inputs(self, contents: Mapping[Table, Array], run_count: int) -> dict[Buffer, Array]:
        """Build the read-only buffers that are in use. The last run fills any rows beyond it."""

        def pack_table(placement: Placement, row_count: int) -> Array:
            if placement.table not in contents:
                return jnp.zeros((row_count, placement.word_count), np.int32)
            words = placement.pack(contents[placement.table])
            return jnp.pad(words, [(0, row_count - len(words)), (0, 0)], "edge")

        def pack_buffer(row_count: int, *buffers: Buffer) -> list[Array]:
            tables = (x for x in self.placements.values() if x.buffer in buffers)
            return [pack_table(placement, row_count) for placement in tables]

        parts = {
            Buffer.COMMON: pack_buffer(1, Buffer.COMMON),
            Buffer.CONSTANTS: pack_buffer(run_count, Buffer.CONSTANTS),
            Buffer.INITIAL: pack_buffer(run_count, Buffer.SHARED, Buffer.STATE),
        }
        return {buffer: jnp.concatenate(tables, 1) for buffer, tables in parts.items() if tables}
