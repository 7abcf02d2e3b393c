"""Tables of continuous variates, for the agents that draw them."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.backends.xla.arrays import reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.sampling import continuous, counter_rng
from qjax.sampling.streams import Noise, get_entry_stream


def sample_uniform(noise: Noise, shape: tuple[int, ...], draw_index: Array | int) -> Array:
    """Draw for each entry of a table of this shape, which includes any lanes."""
    lane_rank = noise.key.ndim - 1
    table_shape = shape[: len(shape) - lane_rank]
    entries = np.arange(math.prod(table_shape), dtype=np.uint32)
    words = [views.expand_leading_axes(noise.key[k], shape) for k in range(3)]
    streams = get_entry_stream(words, entries.reshape(table_shape + (1,) * lane_rank), draw_index)
    episode = noise.episode
    if jnp.ndim(episode):
        episode = views.expand_leading_axes(episode, shape)
    return materialize(counter_rng.draw_uniform(streams, episode))


def sample_normal(noise: Noise, shape: tuple[int, ...], draw_index: Array | int) -> Array:
    """Draw from the uniform draws `draw_index` and `draw_index + 1`."""
    return continuous.sample_normal(partial(sample_uniform, noise, shape), draw_index, materialize)


def sample_dirichlet_weights(noise: Noise, concentration: Array) -> Array:
    """Draw weights that are proportional to a Dirichlet sample along the first axis.

    Each is Gamma(α + 1) · U^(1/α). The second factor is scaled so that the largest in a row is 1:
    at small concentration they would otherwise all underflow.
    """
    exponents = materialize(jnp.log(sample_uniform(noise, concentration.shape, 0)) / concentration)
    max_exponent = materialize(reductions.reduce_first_axis(reductions.maximum, exponents))
    factors = materialize(jnp.exp(exponents - max_exponent[None]))

    # Slot by slot, as one rejection makes all the entries that are drawn together try again.
    def sample_slot(slot: Array, alpha: Array) -> Array:
        draw_uniform = partial(sample_uniform, noise.derive(slot, materialize), alpha.shape)
        return continuous.sample_gamma(draw_uniform, alpha + 1, materialize)

    gammas = reductions.map_first_axis(sample_slot, jnp.arange(len(concentration)), concentration)
    return materialize(gammas * factors)
