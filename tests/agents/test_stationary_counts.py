"""Planners whose stages share their counts."""

from dataclasses import replace

import jax
import numpy as np
import oracle
import pytest
from cases import get_float64_tables, make_stationary_mdp, sum_transition_counts
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax import agents, envs

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "states", "slots"), [("paper", 3, None), ("sharp", 20, 2)])
@pytest.mark.exhaustive_cases("sharp-20-2")
def test_ucbvi_pooled_plans_on_counts_of_all_stages(rule, states, slots):
    def record(now):
        return now.counts[0], now.q, now.visits

    mdp = make_stationary_mdp(states, slots)
    (P, r, _), data = get_float64_tables(mdp), qjax.collect(KEY, mdp, 30)
    agent = agents.ucbvi_pooled(data, rule=rule, stationary=True)
    result = qjax.run(KEY, mdp, agent, 20_000, checkpoints=[1, 50], record=record)
    for counts, q, visits in zip(*map(oracle.f64, result.recorded), strict=True):
        assert_array_equal(counts.sum(-1), visits.sum(0) + oracle.f64(data.visits).sum(0))
        stage_counts = np.broadcast_to(counts, P.shape)
        if rule == "sharp":
            expected = oracle.sharp_plan("ucbvi", stage_counts, r, None, 0.05)
        else:
            expected = oracle.plan("ucbvi", rule, stage_counts, r, None, 20_000, 0.05)[1]
        assert_allclose(q, expected, rtol=1e-5)
    n = counts.sum(-1, keepdims=True)
    assert (abs(counts - n * P[0]) <= 2.5 * np.sqrt(n)).all()


@pytest.mark.slow
def test_ucbvi_learns_random_reward_reached_only_at_last_stage():
    P = np.eye(2)[[[1, 1], [1, 1]]]
    mdp = qjax.MDP(P, [[0.5, 0.5], [0.1, 0.9]], [1, 0], horizon=2, random_rewards=True)
    assert qjax.run(KEY, mdp, agents.ucbvi(rule="sharp", stationary=True), 9000).regret[-1] < 50


@pytest.mark.slow
def test_shared_counts_stay_exact_beyond_int32():
    mdp = qjax.MDP(np.ones((1, 1, 1)), [[1]], horizon=4)
    counts = np.full((4, 1, 1, 1), 2**31 - 1001, np.int32)
    data = qjax.Dataset(counts, counts, mdp.rewards, mdp.reward_range)
    result = qjax.run(KEY, mdp, agents.ucbvi_pooled(data, stationary=True), 999)
    assert sum_transition_counts(result) == 4 * (2**31 - 2)


@pytest.mark.slow
def test_shared_counts_stay_exact_beyond_int32_with_epochs():
    mdp, agent = qjax.MDP(np.ones((1, 1, 1)), [[1]], horizon=9), agents.ucbvi(stationary=True)
    result = qjax.run(KEY, mdp, agent, 2**31 - 1, replan=1, record=lambda now: now.seen)
    assert sum_transition_counts(result) == 9 * int(result.recorded[-1]) > 2**32
    assert_array_equal(result.visits, 2**31 - 1)


def test_run_refuses_transitions_that_differ_between_stages(mdp):
    with pytest.raises(ValueError, match="the MDP has transitions that differ between stages"):
        qjax.run(KEY, mdp, agents.psrl(stationary=True), 10)


def test_run_refuses_random_rewards_that_differ_between_stages():
    mdp = qjax.MDP(np.ones((1, 1, 1)), [[[0]], [[1]]], random_rewards=True)
    with pytest.raises(ValueError, match="random rewards that differ"):
        qjax.run(KEY, mdp, agents.ucbvi(rule="sharp", stationary=True), 10)


def test_sweep_refuses_logged_model_that_differs_between_stages():
    sources = {"other": envs.random_dense(0, 4, 3, 2)}
    with pytest.raises(ValueError, match=r"logged_in\['other'\] has transitions that differ"):
        qjax.sweep(make_stationary_mdp(), K=10, episodes=10, stationary=True, logged_in=sources)


@pytest.mark.exhaustive
def test_sweep_applies_stationary_to_fit_and_every_planner(tmp_path):
    mdp, bonus_agent = make_stationary_mdp(), agents.optimistic(lambda pair, values: 1 / pair.n)
    specs = {"shaping": "q_shaping", "bonus": bonus_agent, "model_free": "q_learning"}
    options = {"K": 50, "seeds": 1, "episodes": 500, "rule": "sharp", "out": tmp_path}
    before = qjax.sweep(mdp, specs, **options).regret
    regret = qjax.sweep(mdp, specs, stationary=[False, True], **options).regret
    assert_array_equal(regret.sel(stationary=False), before)
    offline_key, online_key = jax.random.split(KEY)
    envelope = qjax.fit_envelope(qjax.collect(offline_key, mdp, 50), rule="sharp", stationary=True)
    planners = agents.q_shaping(envelope, stationary=True), replace(bonus_agent, stationary=True)
    for actual, agent in zip(regret[1, :, 0, 0], (*planners, agents.q_learning()), strict=True):
        assert_allclose(actual, qjax.run(online_key, mdp, agent, 500).regret, rtol=1e-5)


@pytest.mark.exhaustive
def test_shared_counts_reduce_regret_on_river_swim():
    def compute_regret(name, episodes):
        options = {"episodes": episodes, "rule": "sharp", "seeds": 32}
        result = qjax.sweep(envs.river_swim(), name, stationary=[False, True], **options)
        return qjax.final_regret(result)["mean"].squeeze()

    assert compute_regret("psrl", 500).sel(stationary=True) < 50
    per_stage, shared = compute_regret("ucbvi", 30_000)
    assert shared < per_stage / 20
