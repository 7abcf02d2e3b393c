"""Sampling an epoch as counts, or as trajectories."""

import jax
import numpy as np
import pytest
import xarray as xr
from cases import emulate_gpu, get_float64_tables, make_ragged_mdp, make_random_mdp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import f64
from scipy import stats

import qjax
from qjax import agents
from qjax.backends.xla import epoch_loop

KEY = jax.random.key(0)
TOTAL = 2 * 10**9


@pytest.fixture(scope="module")
def long_run():
    """Return a ragged model with random rewards, and the visits, counts and Q of a long run."""
    mdp = make_ragged_mdp(1, stationary=True, random_rewards=True)
    agent = agents.ucbvi(rule="sharp", stationary=True)
    options = {"checkpoints": 1, "replan": 0.5, "record": lambda now: (now.counts[0], now.q)}
    result = qjax.run(KEY, mdp, agent, TOTAL, **options)
    (counts,), (q,) = map(f64, result.recorded)
    return mdp, f64(result.visits), counts, q


@pytest.mark.exhaustive
def test_start_counts_follow_initial_distribution(long_run):
    mdp, visits, _, _ = long_run
    initial = get_float64_tables(mdp)[2]
    assert_array_equal(visits.sum((1, 2)), TOTAL)
    expected = TOTAL * initial[initial > 0] / initial.sum()
    assert stats.chisquare(visits[0].sum(1)[initial > 0], expected).pvalue > 1e-3


@pytest.mark.slow
def test_transition_counts_follow_transition_probabilities(long_run):
    mdp, _, counts, _ = long_run
    P = get_float64_tables(mdp)[0][0]
    expected = counts.sum(-1, keepdims=True) * P
    assert not counts[expected == 0].any()
    z_scores = (counts - expected) / np.sqrt(expected * (1 - P) + 1e-9)
    assert stats.kstest(z_scores[(expected > 30) & (P < 0.999)], "norm").pvalue > 1e-3


@pytest.mark.slow
def test_sampled_rewards_have_model_means(long_run):
    # The last stage's Q is a bound on the mean reward, which is tight after many visits.
    mdp, visits, _, q = long_run
    is_frequent = visits[-1] > 1e6
    assert is_frequent.sum() >= 3
    assert_allclose(q[-1][is_frequent], get_float64_tables(mdp)[1][-1][is_frequent], atol=6e-3)


@pytest.mark.slow
def test_epochs_of_one_episode_match_run_without_replan():
    mdp, agent = make_random_mdp(0, (3, 9, 2)), agents.ucbvi(c1=0.3, c2=0.1)
    actual, expected = (qjax.run(KEY, mdp, agent, 3000, replan=replan) for replan in (1e-4, 0))
    assert_array_equal(actual.visits, expected.visits)
    assert_allclose(actual.regret, expected.regret, rtol=1e-6)


@pytest.mark.slow
def test_realised_regret_follows_sampled_starts():
    # Only state 1 has a choice, and the agent never tries the better action there.
    mdp = qjax.MDP(np.ones((2, 2, 2)) / 2, [[0, 0], [0, 1]], [0.7, 0.3], horizon=2)
    agent = agents.optimistic(lambda pair, values: 0 * pair.n)
    options = {"replan": 0.1, "start": "realised", "record": lambda now: now.seen}
    epoch_start = int(qjax.run(KEY, mdp, agent, 10**7, **options).recorded[-1])
    result = qjax.run(KEY, mdp, agent, epoch_start, **options)
    assert result.regret[-1] == result.visits[0, 1, 0] <= 1 + epoch_start * 0.31


@pytest.mark.exhaustive
def test_gpu_samples_same_counts_as_cpu_on_ragged_model(monkeypatch):
    mdp = make_ragged_mdp(1, stationary=True)
    agent = agents.optimistic(lambda pair, values: 0 * pair.n, stationary=True)
    monkeypatch.setattr(epoch_loop, "compute_max_trajectory_count", lambda *_: 0)
    expected = qjax.run(KEY, mdp, agent, 20_000, checkpoints=3, replan=0.5)
    with emulate_gpu():
        actual = qjax.run(KEY, mdp, agent, 20_000, checkpoints=3, replan=0.5)
    assert_array_equal(actual.visits, expected.visits)
    assert_allclose(actual.regret, expected.regret, rtol=1e-5)


@pytest.mark.slow
def test_saved_sweep_resumes_inside_epoch(mdp, tmp_path):
    options = {"seeds": 2, "rule": "sharp", "checkpoints": "log", "replan": 0.1}
    qjax.sweep(mdp, "ucbvi", episodes=10**5, out=tmp_path, **options)
    resumed = qjax.sweep(mdp, "ucbvi", episodes=10**9, out=tmp_path, **options)
    assert_array_equal(resumed.regret, qjax.sweep(mdp, "ucbvi", episodes=10**9, **options).regret)
    assert xr.load_dataset(tmp_path / "result.nc").replan == 0.1


@pytest.mark.slow
def test_saved_sweep_refuses_other_replan(mdp, tmp_path):
    options = {"seeds": 2, "episodes": 10**5, "rule": "sharp", "checkpoints": "log"}
    qjax.sweep(mdp, "ucbvi", replan=0.1, out=tmp_path, **options)
    with pytest.raises(ValueError, match=r"replan is \[0.1\], not \[0.0\]"):
        qjax.sweep(mdp, "ucbvi", replan=0, out=tmp_path, **options)
