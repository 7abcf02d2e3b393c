"""One thread's entry of each table of random numbers that the XLA back end draws."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qjax.backends import devices
from qjax.backends.gpu.cooperative.agent import ThreadNoise
from qjax.backends.gpu.simt.language import Index, Position, Table, fold_range
from qjax.backends.xla.samplers import binomial
from qjax.sampling import continuous, counter_rng, streams
from qjax.utils.barrier import skip_barrier


def derive_noise(noise: ThreadNoise, index: Index) -> ThreadNoise:
    return noise._replace(stream=[streams.derive_word(noise.stream, index, k) for k in range(3)])


def bind_entry(noise: ThreadNoise, entry: Index) -> continuous.DrawUniform:
    """Return the uniform draws of one entry of a table."""

    def draw_uniform(draw_index: Index) -> Array:
        stream = streams.get_entry_stream(noise.stream, jnp.uint32(entry), draw_index)
        return counter_rng.draw_uniform(stream, noise.episode)

    return draw_uniform


def sample_normal(noise: ThreadNoise, entry: Index) -> Array:
    return continuous.sample_normal(bind_entry(noise, entry), 1, skip_barrier)


def sample_posterior_mean(
    noise: ThreadNoise,
    counts: Table,
    stage: Index,
    pair: Array,
    prior: Array,
    read_value: Callable[[Position], Array],
) -> Array:
    """Compute a mean under weights from Dirichlet(counts + prior), as `sample_dirichlet_weights`.

    The table is dense. Its weights are never stored: another call repeats the same draws.
    """

    def add_slot(carry: tuple[Array, Array], next_state: Index) -> tuple[Array, Array]:
        slot_noise = derive_noise(noise, next_state)
        alpha = counts[stage, next_state, pair] + prior + 1
        gamma = continuous.sample_gamma(bind_entry(slot_noise, pair), alpha, skip_barrier)
        weight = gamma * jnp.exp(compute_exponent(next_state) - max_exponent)
        term = jnp.where(weight == 0, 0, weight * read_value(next_state))
        return carry[0] + term, carry[1] + weight

    def compute_exponent(next_state: Index) -> Array:
        entry = next_state * counts.shape[2] + pair
        return jnp.log(bind_entry(noise, entry)(0)) / (counts[stage, next_state, pair] + prior)

    state_count, zero = counts.shape[1], jnp.float32(0)
    max_exponent = fold_range(
        state_count, lambda x, k: jnp.maximum(x, compute_exponent(k)), jnp.float32(-jnp.inf)
    )
    total, weight = fold_range(state_count, add_slot, (zero, zero))
    return total / weight


def sample_binomial(stream: list[Array], trials: Array, odds: Array, category: Index) -> Array:
    """Use the CPU's sampler, as a thread too can branch and leave a loop early."""
    with devices.use_device(devices.get_current_device()._replace(is_cpu=True)):
        return binomial.sample_binomial(stream, trials, odds, category)
