"""A float16 copy of a large table of counts, for one run on a CPU.

A plan reads every count, so its speed is that of the cache level that holds them. The copy has half
the size, and converts to float32 faster than 16-bit integers do. It is read only where it is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize

MAX_EXACT_COUNT = 2**11  # float16 has every integer up to this
MIN_EPISODES = 32  # whose faster plans make up for the conversion


class HalfCounts(NamedTuple):
    table: Array  # [stage, slot, pair]
    max_counts: Array  # [stage]

    @classmethod
    def from_integers(cls, counts: Array, episode_count: Array) -> "HalfCounts":
        """Copy `counts` for `episode_count` plans. For too few, mark every stage as inexact."""

        def convert_counts() -> "HalfCounts":
            return cls(table=counts.astype(jnp.float16), max_counts=counts.max((1, 2)))

        def skip_conversion() -> "HalfCounts":
            max_counts = jnp.full(len(counts), MAX_EXACT_COUNT + 1, counts.dtype)
            return cls(table=views.allocate_zeros(counts.shape, jnp.float16), max_counts=max_counts)

        return lax.cond(episode_count >= MIN_EPISODES, convert_counts, skip_conversion)

    def copy_cells(self, counts: Array, cells: tuple[Array, Array]) -> "HalfCounts":
        """Copy one cell of each stage from the integer table `counts`."""
        stages = reductions.make_indices(len(counts))
        values = materialize(views.gather_clipped(counts, stages, *cells))
        return HalfCounts(
            table=lanes.set_cell_per_stage(self.table, cells, values),
            max_counts=jnp.maximum(self.max_counts, values),
        )

    def read[T](self, reader: Callable[[Array], T], counts: Array, stage: Array | None) -> T:
        """Call `reader` on the copy if it is exact at `stage` (None for all), else on `counts`."""
        maxima = self.max_counts
        max_count = maxima.max() if stage is None else views.read_entry(maxima, stage)
        return lax.cond(
            max_count <= MAX_EXACT_COUNT, lambda: reader(self.table), lambda: reader(counts)
        )
