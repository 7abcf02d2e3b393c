"""Random numbers: a hash of a stream's key and a counter, such as the episode.

The hash is pcg4d (Jarzynski and Olano, "Hash Functions for GPU Rendering", 2020), which costs a
fraction of a `jax.random` draw. It has no state, so noise does not depend on where a run pauses.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

BITS = 30

Stream = Array | Sequence[Array]  # three uint32 words along the first axis


def hash_counter[T: (Array, np.ndarray)](index: T) -> T:
    """Apply the hash's first step. Keys skip it, as they are random already."""
    return index.astype(jnp.uint32) * 1664525 + 1013904223


def draw_word(streams: Stream, index: Array) -> Array:
    """Return entry `index` of each stream, as 32 bits."""

    def mix_words(x: Array, y: Array, z: Array, w: Array) -> tuple[Array, ...]:
        x += y * w
        y += z * x
        z += x * y
        return x, y, z, w + y * z

    words = mix_words(hash_counter(index), streams[0], streams[1], streams[2])
    return mix_words(*(word ^ (word >> 16) for word in words))[3]


def draw_integer(streams: Stream, index: Array) -> Array:
    """Return entry `index` of each stream, as an integer below 2**BITS."""
    return (draw_word(streams, index) >> (32 - BITS)).astype(jnp.int32)


def draw_uniform(streams: Stream, index: Array) -> Array:
    """Return entry `index` of each stream, as a float32 strictly between 0 and 1."""
    return ((draw_integer(streams, index) >> (BITS - 23)).astype(jnp.float32) + 0.5) * 2.0**-23


def convert_to_bernoulli(draws: Array, probability: Array) -> Array:
    """Convert results of `draw_integer` to floats that are 1 with this probability, or else 0."""
    return (draws < (probability * 2**BITS).astype(jnp.int32)).astype(jnp.float32)


def scale_to_draws(sums: Array, total: Array) -> Array:
    """Convert cumulative probabilities to thresholds for `draw_integer`."""
    return jnp.round(jnp.where(sums < total, sums / total, 1) * 2**BITS).astype(jnp.int32)
