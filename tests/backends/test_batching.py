"""`jax.vmap` over any argument of `run` gives the results of separate runs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, emulate_gpu, make_keys, make_random_mdp, run_recorded, stack_trees
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax import agents

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "run_count"),
    [((1, 1, 1), 60), ((3, 2, 20), 70), ((3, 9, 2), 5)],
    ids=["one wide batch", "three narrow batches", "too large for lanes"],
)
@pytest.mark.exhaustive_cases("three narrow batches")
def test_vmap_over_keys_matches_separate_runs(shape, run_count):
    mdp, agent = make_random_mdp(0, shape), agents.ucbvi(c1=0.3, c2=0.1)
    batch = jax.device_get(
        jax.vmap(lambda key: qjax.run(key, mdp, agent, 5000))(make_keys(run_count))
    )
    for seed in (0, run_count - 1):
        expected = qjax.run(jax.random.key(seed), mdp, agent, 5000)
        assert_array_equal(batch.regret[seed], expected.regret)
        assert_array_equal(batch.visits[seed], expected.visits)


def test_nested_vmap_over_mdps_keys_and_envelopes_matches_separate_runs(data):
    def compute_regret(mdp, key, envelope):
        return run_recorded(key, mdp, agents.q_shaping(envelope, c1=0.15, c2=0.02)).regret

    mdps = [CASES["plain"](), CASES["sparse"]()]
    envelopes = [qjax.fit_envelope(data, delta) for delta in (1e-6, 0.5)]
    mapped = jax.vmap(compute_regret, (None, None, 0))
    mapped = jax.vmap(jax.vmap(mapped, (None, 0, None)), (0, None, None))
    actual = np.asarray(jax.jit(mapped)(stack_trees(mdps), make_keys(15), stack_trees(envelopes)))
    expected = [compute_regret(*x) for x in itertools.product(mdps, make_keys(15), envelopes)]
    assert_allclose(actual, np.reshape(expected, actual.shape), rtol=1e-6)
    assert (actual[..., 0, -1] != actual[..., 1, -1]).any()


@pytest.mark.exhaustive
def test_vmap_over_padded_models_on_gpu_matches_cpu():
    mdps = [qjax.envs.random_sparse(seed, 3, 17, 2, 2) for seed in range(5)]

    def run(key, mdp):
        agent = agents.ucbvi(rule="sharp", c1=0.5, c2=0.5)
        result = qjax.run(key, mdp, agent, 300, checkpoints=2)
        return result.regret, result.visits

    expected_regret, expected_visits = zip(*map(run, make_keys(5), mdps), strict=True)
    with emulate_gpu():
        regret, visits = jax.jit(jax.vmap(run))(make_keys(5), stack_trees(mdps))
    assert_array_equal(visits, expected_visits)
    assert_allclose(regret, expected_regret, rtol=1e-3)


def test_vmap_over_replan_returns_nan_only_for_invalid_value(mdp):
    def compute_regret(replan):
        options = {"checkpoints": 3, "replan": replan}
        return qjax.run(jax.random.key(0), mdp, agents.ucbvi(rule="sharp"), 10**9, **options).regret

    regrets = np.asarray(jax.vmap(compute_regret)(jnp.array([0.05, 0.5, -1])))
    assert_allclose(regrets[:2], [compute_regret(0.05), compute_regret(0.5)], rtol=1e-6)
    assert np.isnan(regrets[2]).all()


def test_q_learning_values_in_lanes_match_bit_for_bit():
    # Regret shows a difference in the last bit only if that breaks a tie.
    mdp, agent = CASES["plain"](), agents.q_learning(scale=0.02)

    def compute_q(key):
        return qjax.run(key, mdp, agent, 5000, checkpoints=1, record=lambda now: now.q).recorded

    assert_array_equal(jax.vmap(compute_q)(make_keys(32))[1], compute_q(jax.random.key(1)))
