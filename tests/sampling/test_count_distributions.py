"""The distributions of the samplers that `collect` draws counts from."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from qjax.backends.xla.arrays import fusion
from qjax.backends.xla.samplers.binomial import MIN_QUEUED_SIZE, sample_binomial
from qjax.backends.xla.samplers.multinomial import (
    compute_chained_odds,
    sample_hypergeometric,
    sample_multinomial,
)
from qjax.sampling.streams import derive_stream_keys


@jax.jit
def sample_multinomials(streams, n, weights, counters):
    def sample_batch(streams, n):
        return sample_multinomial(
            streams, jnp.full(streams.shape[1], n), compute_chained_odds(weights), counters
        ).T

    return fusion.compile_as_one_kernel(sample_batch)(streams, n)


@pytest.mark.parametrize(
    ("n", "p"),
    [
        *[(1, 0.3), (7, 0.5), (19, 0.5), (20, 0.5), (40, 0.9), (1000, 0.0101), (10**5, 0.3)],
        *[(10**8, 0.37), (2**31 - 1, 0.5), (2**31 - 1, 2e-9), (2**31 - 1, 1e-8), (10**9, 0.999)],
    ],
)
def test_sample_multinomial_has_binomial_marginal(n, p):
    size = 400_000
    weights = np.float32([p, 1 - p])
    streams = derive_stream_keys(jax.random.key(n), (size,))
    samples = np.asarray(sample_multinomials(streams, n, weights, np.arange(2)))
    distribution = stats.binom(n, weights[0] / weights.sum(dtype=float))
    edges = np.unique(distribution.ppf(stats.norm.cdf(np.linspace(-3.7, 3.7, 40))))
    edges = edges[edges < n]
    observed = np.bincount(np.searchsorted(edges, samples[:, 0]), minlength=len(edges) + 1)
    expected = np.diff(distribution.cdf(edges), prepend=0, append=1) * size
    assert stats.chisquare(observed, expected).pvalue > 1e-3
    assert_array_equal(samples.sum(1), n)


@pytest.mark.parametrize(
    ("items", "size"), [((3, 0, 4), 2), ((50, 20, 30), 99), ((10**9, 5 * 10**8, 7), 3 * 10**8)]
)
@pytest.mark.exhaustive
def test_sample_hypergeometric_has_expected_moments(items, size):
    streams = derive_stream_keys(
        jax.random.key(size),
        (
            50_000,
            3,
        ),
    ).transpose(1, 2, 0)
    samples = oracle.f64(
        jax.vmap(sample_hypergeometric, (0, None, None))(streams, np.int32(items), size)
    )
    total = sum(items)
    shares = np.array(items) / sum(items)
    variance = size * shares * (1 - shares) * (total - size) / (total - 1)
    assert_array_equal(samples.sum(1), size)
    assert (abs(samples.mean(0) - size * shares) <= 4 * np.sqrt(variance / len(samples))).all()
    assert_allclose(samples.var(0), variance, rtol=0.03)


def test_binomial_draw_does_not_depend_on_the_size_of_its_table():
    generator, size = np.random.default_rng(0), MIN_QUEUED_SIZE - 1
    streams = generator.integers(2**32, size=(3, 200, size), dtype=np.uint32)
    trials = np.int32(2 ** generator.uniform(-1, 30.9, (200, size)))
    odds = np.float32(generator.uniform(-0.5, 0.5, (200, size)))
    sample = jax.jit(sample_binomial)
    expected = [sample(streams[:, row], trials[row], odds[row], 3) for row in range(200)]
    assert_array_equal(sample(streams, trials, odds, 3), expected)
