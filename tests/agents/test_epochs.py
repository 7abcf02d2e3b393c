"""`replan`: one plan for each epoch, against the float64 oracle."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import oracle
import pytest
from cases import ConstantAgent, get_float64_tables, make_random_mdp, make_stationary_mdp, slow
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import qjax
from qjax import agents

KEY = jax.random.key(0)
EPISODES, REPLAN, CHECKPOINT_COUNT = 10**6, 0.2, 80
CASES = ["small", slow("padded, stationary")]


class Case(NamedTuple):
    mdp: qjax.MDP
    rule: str
    stationary: bool


@functools.cache
def build_case(name):
    if name == "small":
        return Case(make_random_mdp(1, (4, 3, 3), (-7.0, 13.0)), "sharp", stationary=False)
    return Case(make_stationary_mdp(40, 3), "paper", stationary=True)


def record_epoch(now):
    names = "seen", "regret", "counts", "policy", "q", "visits"
    return {name: getattr(now, name) for name in names}


def record_at(name, *episodes):
    """Return the records at these episodes, by episode."""
    case, requested = build_case(name), np.unique(np.concatenate(episodes))
    padding = EPISODES - np.arange(CHECKPOINT_COUNT - len(requested))[::-1]  # to compile once
    options = {"checkpoints": np.append(requested, padding), "record": record_epoch}
    agent = agents.ucbvi(rule=case.rule, stationary=case.stationary)
    recorded = jax.device_get(
        qjax.run(KEY, case.mdp, agent, EPISODES, replan=REPLAN, **options).recorded
    )
    return {
        episode: {field: oracle.f64(table[index]) for field, table in recorded.items()}
        for index, episode in enumerate(requested)
    }


@functools.cache
def record_epoch_starts(name):
    """Return the records at the start of about 24 epochs, by episode."""
    records = record_at(name, np.geomspace(10, EPISODES / 2, 24).astype(int))
    return record_at(name, [int(now["seen"]) for now in records.values()])


def get_counts(case, now):
    """Return the counts `[H, S, A, S]` that each stage plans on."""
    counts = now["counts"]
    return np.broadcast_to(counts[0], counts.shape) if case.stationary else counts


def compute_epoch_ends(name, factor):
    """Return the oracle's first episode after each epoch, with its length scaled by `factor`."""
    case, ends = build_case(name), []
    stage_count = case.mdp.horizon - 1 + case.stationary
    for first, now in record_epoch_starts(name).items():
        starts, policy = now["visits"][0].sum(-1), now["policy"].astype(int)
        length = oracle.epoch_length(
            get_counts(case, now), starts, policy, REPLAN, stage_count, case.stationary
        )
        ends.append(first + max(1, int(factor * length)))
    return np.array(ends)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases("padded, stationary")
def test_epoch_plan_matches_oracle(name):
    case = build_case(name)
    r, (low, high) = get_float64_tables(case.mdp)[1], case.mdp.reward_range
    for now in record_epoch_starts(name).values():
        counts = get_counts(case, now)
        if case.rule == "sharp":
            q = oracle.sharp_plan("ucbvi", counts, (r - low) / (high - low), None, 0.05)
            q = low * np.arange(len(r), 0, -1)[:, None, None] + (high - low) * q
        else:
            q = oracle.plan("ucbvi", case.rule, counts, r, None, EPISODES, 0.05)[1]
        assert_allclose(now["q"], q, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_epoch_starts_with_all_visits_counted(name):
    for first, now in record_epoch_starts(name).items():
        assert now["seen"] == first
        if build_case(name).stationary:
            assert_array_equal(now["counts"][0].sum(-1), now["visits"].sum(0))
        else:
            assert_array_equal(now["counts"][:-1].sum(-1), now["visits"][:-1])


@pytest.mark.parametrize("name", CASES)
def test_epoch_length_matches_oracle(name):
    firsts = [*record_epoch_starts(name)]
    inside, beyond = compute_epoch_ends(name, 0.9999) - 1, compute_epoch_ends(name, 1.0001)
    assert max(inside - firsts) > 1000
    records = record_at(name, inside, beyond)
    for first, last, following in zip(firsts, inside, beyond, strict=True):
        assert records[last]["seen"] == first < records[following]["seen"]


@pytest.mark.parametrize("name", CASES)
def test_regret_and_visits_grow_in_each_episode_of_epoch(name):
    (P, r, initial), starts = get_float64_tables(build_case(name).mdp), record_epoch_starts(name)
    lasts = compute_epoch_ends(name, 0.9999) - 1
    records = record_at(name, np.add([*starts], 1), lasts)
    for (first, start), last in zip(starts.items(), lasts, strict=True):
        gaps = oracle.values(P, r)[0] - oracle.values(P, r, start["policy"].astype(int))[0]
        for episode in (first + 1, last):
            increase, now = (episode - first) * initial @ gaps[0], records[episode]
            tolerance = 3e-7 * now["regret"]
            assert_allclose(now["regret"] - start["regret"], increase, rtol=1e-4, atol=tolerance)
            assert_array_equal(now["visits"].sum((1, 2)), episode)


@pytest.mark.parametrize(
    "agent", [agents.q_learning(), ConstantAgent(0)], ids=["q_learning", "subclass"]
)
def test_run_refuses_replan_for_agent_without_counts(mdp, agent):
    with pytest.raises(ValueError, match="replan needs an agent that plans on counts"):
        qjax.run(KEY, mdp, agent, 10, replan=0.01)


def test_sweep_refuses_replan_for_agent_without_counts(mdp):
    with pytest.raises(ValueError, match="agent 'q_learning' does not plan on counts"):
        qjax.sweep(mdp, ["ucbvi", "q_learning"], episodes=10, replan=0.01)


@pytest.mark.parametrize("replan", [-0.1, 100, True, np.nan])
def test_run_refuses_invalid_replan(mdp, replan):
    with pytest.raises(ValueError, match=r"replan is .*a number from 0 to 1"):
        qjax.run(KEY, mdp, agents.ucbvi(), 10, replan=replan)


@pytest.mark.exhaustive
def test_regret_and_plan_count_distributions_match_oracle():
    mdp, rng = make_random_mdp(1, (3, 3, 2)), np.random.default_rng(0)
    samples = [
        oracle.run_with_epochs(*get_float64_tables(mdp), 20_000, 0.3, rng) for _ in range(200)
    ]
    options = {"seeds": 512, "episodes": 20_000, "checkpoints": 1, "rule": "sharp", "replan": 0.3}
    result = qjax.sweep(mdp, "ucbvi", record=lambda now: now.plans + 1, **options)
    for actual, expected in zip((result.regret, result.recorded), np.array(samples).T, strict=True):
        assert stats.ks_2samp(actual.values.ravel(), expected).pvalue > 1e-3


@pytest.mark.exhaustive
def test_small_replan_changes_regret_by_under_three_percent(mdp):
    result = qjax.sweep(mdp, "ucbvi", seeds=64, episodes=10**6, replan=[0, 0.01])
    assert abs(qjax.final_regret(result, baseline={"replan": 0})["ratio"][1] - 1) < 0.03
