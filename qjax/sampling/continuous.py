"""Elementwise samplers that turn uniform draws into normal and gamma variates."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.utils.barrier import Barrier

# sin(x) / x in powers of x², exact to float32 up to a right angle. `jnp.sin` is far slower.
SINE_SERIES = np.float32([(-1) ** k / math.factorial(2 * k + 1) for k in range(5, -1, -1)])


DrawUniform = Callable[[Array | int], Array]  # from the index of a draw


def sample_normal(draw_uniform: DrawUniform, draw_index: Array | int, barrier: Barrier) -> Array:
    """Apply the Box-Muller transform to the draws `draw_index` and `draw_index + 1`."""
    first_uniform, second_uniform = draw_uniform(draw_index), draw_uniform(draw_index + 1)
    radius = barrier(jnp.sqrt(-2 * jnp.log(first_uniform)))
    angle = math.pi * (second_uniform - 0.5)
    square = angle * angle
    series = functools.reduce(lambda total, term: total * square + term, SINE_SERIES)
    return barrier(radius * angle * series)


def sample_gamma(draw_uniform: DrawUniform, alpha: Array, barrier: Barrier) -> Array:
    """Sample Gamma(`alpha`), for `alpha` ≥ 1, with the draws from 1 on."""
    # Any other `alpha` comes from an invalid traced value, and would be rejected for ever.
    d = barrier(jnp.where((alpha >= 1) & (alpha < 1e31), alpha, 1) - 1 / 3)

    def retry_draw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        gammas, draw_index = carry
        normal = sample_normal(draw_uniform, draw_index, barrier)
        proposal, is_accepted = _attempt_gamma(d, normal, draw_uniform(draw_index + 2), barrier)
        return jnp.where((gammas == 0) & is_accepted, proposal, gammas), draw_index + 3

    initial = jnp.zeros_like(d), jnp.uint32(1)
    gammas, _ = lax.while_loop(lambda carry: (carry[0] == 0).any(), retry_draw, initial)
    return gammas


def _attempt_gamma(
    d: Array, normal: Array, uniform: Array, barrier: Barrier
) -> tuple[Array, Array]:
    """Make one attempt of Marsaglia and Tsang, "A Simple Method for Generating Gamma Variables".

    Args:
        d: the shape parameter, which must be at least 1, minus 1/3.
        normal, uniform: independent standard draws.
        barrier: the back end's.

    Returns:
        The proposal, and whether it is accepted.
    """
    # Dividing by a root would round differently with and without lanes.
    w = barrier(normal * jnp.sqrt(1 / (9 * d)))
    # Their test, with the large terms cancelled by hand so that float32 can evaluate it.
    log_ratio = barrier(3 * d * (jnp.log1p(w) - w * (1 - w * (1 / 2 - w / 3))))
    return d * (1 + w) ** 3, (w > -1) & (jnp.log(uniform) < log_ratio)
