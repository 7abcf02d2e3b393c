"""Multinomial and hypergeometric draws, as chains of binomial ones.

A category's noise depends on its label alone, so leaving out those of weight 0 changes nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.xla.arrays import reductions
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.arrays.views import allocate_zeros, cast_to_unsigned, read_entry, write_row
from qjax.backends.xla.samplers.binomial import is_any_set, sample_binomial
from qjax.sampling.binomial import compute_odds
from qjax.sampling.counter_rng import Stream


def compute_chained_odds(weights: Array, groups: Array | None = None) -> Array:
    """Compute the odds of each category on the first axis against the later ones of its group."""
    if groups is None:
        zero = jnp.zeros_like(weights[0])
        _, later_weights = lax.scan(lambda x, y: (x + y, x), zero, weights, reverse=True)
    else:
        _, later_weights = reductions.compute_running_sums(weights, groups, reverse=True)
    return compute_odds(weights, later_weights)


def sample_multinomial(stream: Stream, trials: Array, odds: Array, labels: Array) -> Array:
    """Split `trials` among categories, along a new first axis. See `compute_chained_odds`."""

    def sample_category(carry: tuple[Array, Array], index: Array) -> tuple[Array, Array]:
        remaining, counts = carry
        count = sample_binomial(
            stream, remaining, read_entry(odds, index), read_entry(labels, index)
        )
        return remaining - count, write_row(counts, index, count)

    initial = trials, allocate_zeros((len(odds), *jnp.shape(trials)), jnp.int32)
    _, counts = reductions.loop_over_stages(sample_category, initial, len(odds), may_unroll=False)
    return counts


def sample_grouped_multinomials(
    streams: Array, trials: Array, odds: Array, labels: Array, groups: Array
) -> Array:
    """Split each `trials[group]`, where the categories of all groups are concatenated."""

    def sample_category(
        carry: tuple[Array, Array], category: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        remaining, previous_group = carry
        group, category_odds, label = category
        remaining = jnp.where(group == previous_group, remaining, read_entry(trials, group))
        count = sample_binomial(read_entry(streams, group), remaining, category_odds, label)
        return (remaining - count, group), count

    _, counts = lax.scan(sample_category, (jnp.int32(0), jnp.int32(-1)), (groups, odds, labels))
    return counts


class _Correction(NamedTuple):
    """A step of `sample_hypergeometric`: it adds `sign` times a binomial draw to each count."""

    trials: Array
    odds: Array
    sign: Array

    @classmethod
    def from_counts(cls, items: Array, chosen: Array, size: Array) -> "_Correction":
        missing = (size - chosen.sum(0, jnp.int32))[None]
        movable = jnp.where(missing > 0, items - chosen, chosen)
        unmoved_count = movable.sum(0, jnp.int32, keepdims=True) - abs(missing)
        odds = compute_odds(jnp.float32(abs(missing)), jnp.float32(unmoved_count))
        return cls(trials=movable, odds=odds, sign=jnp.sign(missing))


def sample_hypergeometric(streams: Array, items: Array, size: Array) -> Array:
    """Count each kind among `size` items that are chosen at random from `items[kind]`.

    Each iteration moves items in or out independently, at the rate that would reach `size` on
    average. No iteration favours any item, so the final set is uniform.
    """

    def correct_total(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, iteration = carry
        trials, odds, sign = _Correction.from_counts(items, chosen, size)
        return chosen + sign * sample_binomial(streams.T, trials, odds, iteration), iteration + 1

    initial = jnp.zeros_like(items), jnp.int32(0)
    chosen, _ = lax.while_loop(lambda x: x[0].sum(dtype=jnp.int32) != size, correct_total, initial)
    return chosen


def sample_partitioned_multinomials(
    streams: Array, items: Array, size: Array, others: Array, odds: Array, labels: Array
) -> Array:
    """Call `sample_hypergeometric`, then `sample_multinomial` for each of three sets of items.

    The sets are the `size` chosen `items`, the remaining `items`, and `others`. One loop makes all
    the draws, because every call of `sample_binomial` takes a second to compile.

    Args:
        streams: `[3, 4, kind]`, for the three sets and for the choice.
        items: `[kind]`, like `others`.
        size: a scalar.
        others: items that cannot be chosen.
        odds: `[category, kind]`, from `compute_chained_odds`.
        labels: `[category, kind]`. Any lanes have length 1 here, and end the other arguments.

    Returns:
        The counts `[3, kind, category]`.
    """
    # Phase 0 chooses. Lanes fill the vectors, so each set then takes a phase, and an empty one is
    # skipped. Without lanes, phase 1 splits all three.
    sets_per_phase = 1 if size.ndim else 3
    last_category = len(odds) - 1  # it takes the remainder
    is_first_set = (jnp.arange(sets_per_phase) == 0).reshape(-1, *(1,) * items.ndim)

    def run_phase(carry: tuple[Array, Array], phase: Array) -> tuple[Array, Array]:
        chosen, counts = carry
        is_choosing = phase == 0
        first_set = jnp.where(is_choosing, 0, (phase - 1) * sets_per_phase)
        first_stream = jnp.where(is_choosing, 3, first_set)
        stream_indices = jnp.minimum(first_stream + jnp.arange(sets_per_phase), 3)
        words = [
            materialize(jnp.stack([read_entry(streams, word, k) for k in stream_indices]))
            for word in range(3)
        ]

        def write_counts(counts: Array, category: Array | int, table: Array) -> Array:
            category = jnp.where(is_choosing, last_category, category)  # it is overwritten later
            corner = cast_to_unsigned(first_set, 0, category, *(0,) * size.ndim)
            return lax.dynamic_update_slice(counts, table[:, :, None], corner)

        # `table` holds the items that are chosen so far, or else those without a category yet.
        def is_unfinished(carry: tuple[Array, Array, Array]) -> Array:
            table, _, step = carry
            is_pending = table.sum((0, 1), jnp.int32) != jnp.where(is_choosing, size, 0)
            return is_any_set(is_pending) & (is_choosing | (step < last_category))

        def draw_once(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            table, counts, step = carry
            correction = _Correction.from_counts(items, table[0], size)
            draws = sample_binomial(
                words,
                jnp.where(is_choosing, correction.trials[None] * is_first_set, table),
                jnp.where(is_choosing, correction.odds, read_entry(odds, step)),
                jnp.where(is_choosing, step, read_entry(labels, step)),
            )
            counts = write_counts(counts, step, draws)
            return (
                table + jnp.where(is_choosing, correction.sign[None], -1) * draws,
                counts,
                step + 1,
            )

        sets = jnp.where(is_choosing, 0, jnp.stack([chosen, items - chosen, others]))
        table = lax.dynamic_slice_in_dim(sets, first_set, sets_per_phase)
        table, counts, _ = lax.while_loop(is_unfinished, draw_once, (table, counts, jnp.int32(0)))
        return jnp.where(is_choosing, table[0], chosen), write_counts(counts, last_category, table)

    initial = (
        jnp.zeros_like(items),
        allocate_zeros((3, len(items), len(odds), *size.shape), jnp.int32),
    )
    phase_count = 1 + 3 // sets_per_phase
    _, counts = reductions.loop_over_stages(run_phase, initial, phase_count, may_unroll=False)
    return counts
