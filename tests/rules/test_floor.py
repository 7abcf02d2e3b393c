"""The floor: a lower confidence bound on the safe policy's value."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import oracle
import pytest
from cases import CASES, get_float64_tables, make_keys, make_ragged_mdp, make_random_mdp
from numpy.testing import assert_allclose
from scipy import special

import qjax
from qjax import envs
from qjax.rules import floor

KEY = jax.random.key(0)
slow = pytest.mark.slow


def test_compute_rate_exceeds_redundancy_of_mixture_over_supports():
    S = 4
    counts = np.array(list(itertools.product([0, 1, 2, 7, 300], repeat=S)))[1:]
    n = counts.sum(1)
    support = np.count_nonzero(counts, axis=1)
    max_log_likelihood = special.xlogy(counts, counts / n[:, None]).sum(1)
    # The Krichevsky-Trofimov mixture on the support, and a uniform prior on its size and states.
    log_mixture = (special.gammaln(counts + 0.5) - special.gammaln(0.5)).sum(1)
    log_mixture += special.gammaln(support / 2) - special.gammaln(n + support / 2)
    log_mixture -= np.log(S * special.comb(S, support))
    rate = floor.compute_rate(np.float32(n), support, shape=(1, S, 1), m=1, delta=1.0)
    assert (max_log_likelihood - log_mixture <= n * oracle.f64(rate) + 1e-5).all()


@pytest.mark.parametrize(
    "kind", ["dense", *(pytest.param(kind, marks=slow) for kind in ("random", "ragged"))]
)
def test_floor_matches_oracle(kind):
    mdp = make_ragged_mdp(0) if kind == "ragged" else make_random_mdp(2, (4, 3, 3), sparse=True)
    data = qjax.collect(KEY, mdp.replace_fields(random_rewards=kind == "random"), 3000)
    envelope = qjax.fit_envelope(data, 0.1, "sharp")
    reward_squares = oracle.f64(data.moments.squares) if kind == "random" else None
    _, rewards, _ = get_float64_tables(mdp)
    policy = np.asarray(envelope.safe_policy)
    expected = oracle.floor(oracle.f64(data.counts), rewards, policy, 0.1, reward_squares)
    assert_allclose(envelope.floor, expected, atol=1e-5)


@pytest.mark.parametrize("rule", ["paper", "sharp"])
def test_safe_policy_floor_bounds_policy_value(rule):
    mdp = CASES["other units"]()
    for seed, K in enumerate([0, 50, 2000, 10**8]):
        envelope = qjax.fit_envelope(qjax.collect(jax.random.key(seed), mdp, K), rule=rule)
        values = np.asarray(qjax.evaluate(mdp, envelope.q_lower.argmax(-1)).v[0])
        stored_floor = qjax.diagnostics.safe_policy_floor(envelope)
        derived_floor = qjax.diagnostics.safe_policy_floor(replace(envelope, floor=None))
        floors = np.array([stored_floor, derived_floor])
        assert (floors <= values + 1e-4).all()
    assert (floors > values - 0.5).all()  # at the largest K


def measure_coverage(*, random_rewards):
    mdp = make_random_mdp(3, (3, 6, 2), (-7.0, 13.0)).replace_fields(random_rewards=random_rewards)

    def is_covered(setting):
        key, K = setting
        envelope = qjax.fit_envelope(qjax.collect(key, mdp, K), 0.2, "sharp")
        return (envelope.floor <= qjax.evaluate(mdp, envelope.safe_policy).v).all()

    return jax.lax.map(is_covered, (make_keys(2000), np.int32(np.geomspace(1, 1e6, 2000)))).mean()


@pytest.mark.parametrize(
    "random_rewards",
    [pytest.param(False, marks=pytest.mark.exhaustive), pytest.param(True, marks=slow)],
)
def test_floor_covers_safe_policy_value(random_rewards):
    assert measure_coverage(random_rewards=random_rewards) > 0.99


@pytest.mark.exhaustive
def test_floor_fails_with_reduced_rate(monkeypatch):
    monkeypatch.setattr(floor, "compute_rate", lambda n, *_: 0.1 / (n + 1))
    jax.clear_caches()
    coverage = measure_coverage(random_rewards=False)
    jax.clear_caches()
    assert coverage < 0.8


@slow
@pytest.mark.parametrize("build", [envs.air_cargo, lambda: envs.layered(42)])
@pytest.mark.exhaustive_cases("air_cargo")
def test_floor_of_large_log_is_near_optimal_value(build):
    mdp = build()
    data = qjax.collect(KEY, mdp, 10**7)
    optimal_value = qjax.solve(mdp).v[0] @ mdp.initial
    for privacy in (None, 3.0):
        envelope = qjax.fit_envelope(data, rule="sharp", privacy=privacy, key=KEY)
        assert (
            0.95 * optimal_value
            < qjax.diagnostics.safe_policy_floor(envelope) @ mdp.initial
            < optimal_value
        )
