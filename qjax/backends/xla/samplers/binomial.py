"""Tables of binomial draws. An entry's result does not depend on the table that it is in."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qjax.backends.xla.arrays import fusion, reductions, views
from qjax.backends.xla.arrays.fusion import add_fusion_barrier, materialize
from qjax.backends.xla.arrays.occupied import CHUNK_SIZE
from qjax.sampling import counter_rng
from qjax.sampling.binomial import (
    MAX_ATTEMPTS,
    MAX_INVERSION_STEPS,
    MIN_REJECTION_MEAN,
    InversionState,
    RejectionSampler,
)
from qjax.sampling.counter_rng import Stream

STEPS_PER_ITERATION = 4  # of an inversion on a CPU
# On a CPU, a table of this size tries the squeeze first, and queues the entries that fail it.
MIN_QUEUED_SIZE = 1024


class _Draws(NamedTuple):
    """The parameters of each draw, as tables of one shape."""

    stream: tuple[Array, Array, Array]
    counter: Array
    trials: Array
    odds: Array

    @property
    def p(self) -> Array:
        return abs(self.odds)

    def compute_mean(self) -> Array:
        """Compute the expected count of the rarer outcome, rounded once for all its uses."""
        return add_fusion_barrier(self.trials.astype(jnp.float32) * self.p)

    def draw_uniform(self, offset: Array | int) -> Array:
        return counter_rng.draw_uniform(self.stream, self.counter + offset)

    def count_successes(self, rarer_count: Array) -> Array:
        return jnp.where(jnp.signbit(self.odds), self.trials - rarer_count, rarer_count)


# From the draws, their means and which of them to sample, to the counts of the rarer outcome.
Method = Callable[[_Draws, Array, Array], Array]


def sample_binomial(stream: Stream, trials: Array, odds: Array, category: ArrayLike) -> Array:
    """Draw the number of successes in `trials`.

    Args:
        stream: its three words broadcast to `trials`, like the arguments below.
        trials: an int32 table.
        odds: from `compute_odds`.
        category: distinguishes the draws of one stream.
    """
    shape = jnp.shape(trials)
    counter = jnp.uint32(category) * (2 * MAX_ATTEMPTS)
    draws = _Draws((stream[0], stream[1], stream[2]), counter, trials, odds)
    draws = jax.tree.map(lambda table: jnp.broadcast_to(table, shape), draws)
    if not (shape and fusion.is_on_cpu()):
        return _sample_table(draws)
    size = math.prod(shape)

    def flatten_and_pad(table: Array) -> Array:
        if size >= MIN_QUEUED_SIZE:  # a loop that also flattens a broadcast is not vectorised
            table = materialize(table)
        return materialize(jnp.pad(table.ravel(), (0, -size % CHUNK_SIZE)))

    draws = jax.tree.map(flatten_and_pad, draws)
    if size >= MIN_QUEUED_SIZE:
        successes = _sample_with_queue(draws)
    elif size <= CHUNK_SIZE:
        successes = _sample_table(draws)
    else:  # all entries of a chunk wait for its slowest
        chunks = jax.tree.map(lambda table: table.reshape(-1, CHUNK_SIZE), draws)
        successes = reductions.map_first_axis(_sample_table, chunks)
    return successes.ravel()[:size].reshape(shape)


@jax.jit  # traced once for all its callers
def _sample_table(draws: _Draws) -> Array:
    return draws.count_successes(_sample_rarer_counts(draws, _sample_by_rejection))


def _sample_rarer_counts(draws: _Draws, rejection_method: Method) -> Array:
    def apply_method(method: Method, is_selected: Array, counts: Array) -> Array:
        return jnp.where(is_selected, method(draws, mean, is_selected), counts)

    mean = draws.compute_mean()
    counts = jnp.zeros_like(draws.trials)
    for method, is_selected in (
        (_sample_by_inversion, (mean > 0) & (mean < MIN_REJECTION_MEAN)),
        (rejection_method, mean >= MIN_REJECTION_MEAN),
    ):
        sample_selected = partial(apply_method, method, is_selected)
        if fusion.is_on_cpu():
            counts = lax.cond(is_selected.any(), sample_selected, lambda x: x, counts)
        else:
            counts = sample_selected(counts)
    return counts


def _sample_by_inversion(draws: _Draws, mean: Array, is_selected: Array) -> Array:
    p = draws.p
    n, odds_ratio = draws.trials.astype(jnp.float32), materialize(p / (1 - p))

    def advance_search(state: InversionState, steps: int = STEPS_PER_ITERATION) -> InversionState:
        for _ in range(steps):
            state = state.advance(n, odds_ratio)
        return state

    state = InversionState.from_uniform(jnp.where(is_selected, draws.draw_uniform(0), -1), n, p)
    if fusion.is_on_cpu():
        state = lax.while_loop(lambda state: state.is_searching.any(), advance_search, state)
    else:  # in one launch
        state = advance_search(state, MAX_INVERSION_STEPS)
    return jnp.minimum(state.successes, draws.trials)


def _prepare_attempts(draws: _Draws, mean: Array) -> Callable[[Array], Array]:
    """Return a function from the index of an attempt to its counts, or -1 where it is rejected."""
    sampler = RejectionSampler.from_parameters(draws.trials, draws.p, mean, materialize)
    return lambda attempt: sampler.attempt(
        draws.draw_uniform(2 * attempt), draws.draw_uniform(2 * attempt + 1), materialize
    )


def _sample_by_rejection(draws: _Draws, mean: Array, is_selected: Array) -> Array:
    attempt_draw = _prepare_attempts(draws, mean)
    if not fusion.is_on_cpu():  # all attempts at once, so that nothing waits for a loop
        attempts = jax.vmap(attempt_draw)(reductions.make_indices(MAX_ATTEMPTS))
        return jnp.take_along_axis(attempts, (attempts >= 0).argmax(0)[None], 0)[0].clip(0)

    def is_pending(carry: tuple[Array, Array]) -> Array:
        counts, attempt = carry
        return (counts < 0).any() & (attempt < MAX_ATTEMPTS)

    def retry_draw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, attempt = carry
        return jnp.where(counts < 0, attempt_draw(attempt), counts), attempt + 1

    initial = -is_selected.astype(jnp.int32), jnp.uint32(0)
    counts, _ = lax.while_loop(is_pending, retry_draw, initial)
    return counts.clip(0)


def is_any_set(flags: Array) -> Array:
    """Compute `flags.any()` with vectors. XLA:CPU would reduce a long array byte by byte."""
    rows = jnp.pad(jnp.int32(flags).ravel(), (0, -flags.size % CHUNK_SIZE)).reshape(-1, CHUNK_SIZE)
    return materialize(rows).sum() > 0


def _attempt_squeeze(draws: _Draws) -> Array:
    """Return the counts that need neither inversion nor a logarithm, and -1 elsewhere."""

    def squeeze_large_means(counts: Array) -> Array:
        sampler = RejectionSampler.from_parameters(draws.trials, draws.p, mean, materialize)
        sampled = sampler.attempt_squeeze(draws.draw_uniform(0), draws.draw_uniform(1), materialize)
        return jnp.where(mean >= MIN_REJECTION_MEAN, sampled, counts)

    mean = draws.compute_mean()
    has_large_mean = is_any_set(mean >= MIN_REJECTION_MEAN)
    return lax.cond(has_large_mean, squeeze_large_means, lambda x: x, -jnp.int32(mean > 0))


class _Queue(NamedTuple):
    """The entries of a flat table whose count is not drawn yet."""

    indices: Array  # the first `length` are in use
    length: Array

    def append_if(self, is_pending: Array, index: Array) -> "_Queue":
        return _Queue(views.write_row(self.indices, self.length, index), self.length + is_pending)


@jax.jit
def _sample_with_queue(draws: _Draws) -> Array:
    """Sample a flat table, and spend each attempt only on the entries that need it."""
    counts = materialize(_attempt_squeeze(draws))

    def queue_entry(queue: _Queue, index: Array) -> _Queue:
        return queue.append_if(views.read_entry(counts, index) < 0, index.astype(jnp.uint32))

    def is_pending(carry: tuple[Array, _Queue, Array]) -> Array:
        _, queue, attempt = carry
        return (queue.length > 0) & (attempt < MAX_ATTEMPTS)

    def retry_queue(carry: tuple[Array, _Queue, Array]) -> tuple[Array, _Queue, Array]:
        counts, queue, attempt = carry
        return *_attempt_queued(draws, counts, queue, attempt), attempt + 1

    empty = _Queue(jnp.zeros(len(counts), jnp.uint32), jnp.uint32(0))
    queue = reductions.loop_over_stages(queue_entry, empty, len(counts))
    counts, _, _ = lax.while_loop(is_pending, retry_queue, (counts, queue, jnp.uint32(0)))
    return draws.count_successes(counts.clip(0))


def _attempt_queued(
    draws: _Draws, counts: Array, queue: _Queue, attempt: Array
) -> tuple[Array, _Queue]:
    """Make one attempt for each entry of `queue`, and compact the rejected ones in place."""

    def attempt_once(draws: _Draws, mean: Array, is_selected: Array) -> Array:
        return _prepare_attempts(draws, mean)(attempt)

    def attempt_chunk(chunk: Array, carry: tuple[Array, _Queue]) -> tuple[Array, _Queue]:
        _, rejected = carry
        first = chunk * CHUNK_SIZE
        indices = materialize(lax.dynamic_slice(rejected.indices, [first], [CHUNK_SIZE]))
        selected = materialize(jax.tree.map(lambda table: views.gather(table, indices), draws))
        sampled = _sample_rarer_counts(selected, attempt_once)

        def store_entry(k: Array, carry: tuple[Array, _Queue]) -> tuple[Array, _Queue]:
            counts, rejected = carry
            index, count = views.read_entry(indices, k), views.read_entry(sampled, k)
            return views.write_row(counts, index, count), rejected.append_if(count < 0, index)

        entry_count = jnp.minimum(queue.length - first, CHUNK_SIZE)
        return lax.fori_loop(np.uint32(0), entry_count, store_entry, carry)

    chunk_count = (queue.length + CHUNK_SIZE - 1) // CHUNK_SIZE
    initial = counts, queue._replace(length=jnp.uint32(0))
    return lax.fori_loop(np.uint32(0), chunk_count, attempt_chunk, initial)
