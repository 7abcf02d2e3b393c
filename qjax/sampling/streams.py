"""Which stream each random number comes from. Every back end must use these to repeat a run.

A run's key gives one stream for each stage's state, one for each stage's reward if those are
random, and one for the agent. The episode number is the counter within a stream.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.sampling.counter_rng import Stream, draw_word, hash_counter
from qjax.utils.barrier import Barrier, skip_barrier

FIRST_DRAW_STREAM = 2**28  # for further posterior draws, above the stream of any slot


def derive_root(key: Array) -> Array:
    """Derive the three words that determine all the streams of a JAX PRNG key."""
    # A whole table from `jax.random` would take a second to compile.
    return jax.random.bits(key, (3,), jnp.uint32)


def derive_stream_keys(
    key: Array, shape: tuple[int, ...], barrier: Barrier = skip_barrier
) -> Array:
    """Derive independent streams `[3, *shape]` from a JAX PRNG key, or from its `derive_root`."""
    root = key if key.shape == (3,) else barrier(derive_root(key))
    indices = jnp.arange(3 * math.prod(shape), dtype=jnp.uint32)
    return barrier(draw_word(root, indices)).reshape(3, *shape)


class Noise(NamedTuple):
    """An agent's noise for one episode."""

    key: Array  # [3], then any lanes
    episode: Array  # one number, or one for each lane

    def derive(self, index: ArrayLike, barrier: Barrier = skip_barrier) -> "Noise":
        """Return an independent stream for each `index`, such as a stage."""
        words = np.arange(3, dtype=np.uint32).reshape(3, *(1,) * (self.key.ndim - 1))
        return self._replace(key=barrier(derive_word(self.key[:, None], index, words)))


def derive_word(stream: Stream, index: ArrayLike, word: ArrayLike) -> Array:
    """Return one of the three words of the stream that `Noise.derive` gives for `index`."""
    return draw_word(stream, 3 * jnp.uint32(index) + word)


def get_entry_stream[T: (Array, np.ndarray)](
    stream: Stream, entry: T, draw_index: ArrayLike
) -> list[Array]:
    """Return the stream of one draw for one entry of a table."""
    return [
        stream[0] + hash_counter(entry),
        stream[1] + hash_counter(jnp.uint32(draw_index)),
        stream[2],
    ]


def get_epoch_stream(stream: Stream, state: Array, hashed_first_episode: Array) -> list[Array]:
    """Return the stream of one state in one epoch, given `hash_counter` of the epoch's start."""
    return [stream[0] + hash_counter(state), stream[1] + hashed_first_episode, stream[2]]
