"""`record`: what `Now` shows at a checkpoint, and the diagnostics that read it."""

import jax
import numpy as np
import oracle
import pytest
from cases import CASES, ConstantAgent, get_float64_tables, make_keys, make_ragged_mdp
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax import agents, diagnostics

KEY = jax.random.key(0)


def record_all(now):
    names = "policy", "v", "q", "counts", "visits", "episode"
    return {name: getattr(now, name) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dense", "ragged"])
@pytest.mark.exhaustive_cases("ragged")
def test_record_shows_oracle_plan_for_its_counts(model):
    mdp = CASES["other units"]() if model == "dense" else make_ragged_mdp(0)
    result = qjax.run(KEY, mdp, agents.ucbvi(rule="sharp"), 3000, checkpoints=3, record=record_all)
    recorded = jax.device_get(result.recorded)
    assert_array_equal(recorded["episode"], result.episodes)
    assert_array_equal(recorded["visits"][-1], result.visits)
    assert_array_equal(recorded["counts"].sum(-1)[:, :-1], recorded["visits"][:, :-1])
    Q = np.array(
        [
            oracle.sharp_plan("ucbvi", x, get_float64_tables(mdp)[1], None, 0.05)
            for x in recorded["counts"]
        ]
    )
    assert_allclose(recorded["q"], Q, atol=2e-5)
    assert_allclose(recorded["v"][:, :-1], Q.max(-1), atol=2e-5)
    chosen = np.take_along_axis(Q, recorded["policy"][..., None], -1)[..., 0]
    assert_allclose(chosen, Q.max(-1), atol=2e-5)


@pytest.mark.slow
def test_record_shows_q_of_q_learning(mdp):
    result = qjax.run(KEY, mdp, agents.q_learning(), 50, checkpoints=1, record=lambda now: now.q)
    assert_array_equal(np.asarray(result.recorded)[0] != 4, np.asarray(result.visits) > 0)


@pytest.mark.slow
def test_record_shows_state_of_subclass(mdp):
    assert_array_equal(
        qjax.run(KEY, mdp, ConstantAgent(2), 5, record=lambda now: now.state).recorded, 2
    )


def test_record_names_quantity_that_agent_lacks(mdp):
    with pytest.raises(ValueError, match=r"now\.counts, which this agent does not keep"):
        qjax.run(KEY, mdp, agents.q_learning(), 5, record=lambda now: now.counts)


@pytest.fixture(scope="module")
def recorded_runs():
    """Return a model, and 32 runs with the default bonus followed by 32 with none."""
    mdp = CASES["plain"]()

    def run(key, scale):
        agent = agents.ucbvi(rule="sharp", c1=2 * scale, c2=14 / 3 * scale)
        return qjax.run(key, mdp, agent, 2000, checkpoints=4, record=lambda now: now.q)

    return mdp, jax.device_get(jax.vmap(run)(make_keys(64), np.repeat([1.0, 0.0], 32)))


@pytest.mark.slow
def test_pair_regret_is_visits_times_gap(recorded_runs):
    mdp, results = recorded_runs
    V, Q = oracle.values(*get_float64_tables(mdp)[:2])
    regret = np.asarray(diagnostics.pair_regret(mdp, results.visits))
    assert_allclose(regret, results.visits * (V[:-1, :, None] - Q), rtol=1e-5, atol=1e-9)
    assert_allclose(regret.sum((1, 2, 3)).mean(), results.regret[:, -1].mean(), rtol=0.02)


@pytest.mark.slow
def test_optimism_holds_only_with_bonus(recorded_runs):
    mdp, results = recorded_runs
    is_optimistic = np.asarray(diagnostics.optimism(mdp, results.recorded)).all((1, 2, 3, 4))
    assert_array_equal(is_optimistic, np.arange(64) < 32)


@pytest.mark.slow
def test_plot_pair_regret_shows_largest_means(recorded_runs):
    mdp, results = recorded_runs
    means = np.mean(diagnostics.pair_regret(mdp, results.visits), 0)
    bars = qjax.plot.pair_regret(mdp, results.visits, most=3).patches
    assert_allclose([bar.get_width() for bar in bars], np.sort(means, None)[:-4:-1], rtol=1e-5)


@pytest.mark.slow
def test_plot_optimism_shows_smallest_margin(recorded_runs):
    mdp, results = recorded_runs
    margins = results.recorded[-1] - oracle.values(*get_float64_tables(mdp)[:2])[1]
    lines = qjax.plot.optimism(mdp, results.recorded[-1], results.episodes[-1]).get_lines()
    assert_allclose(lines[1].get_ydata(), margins[:, :-1].min((1, 2, 3)), atol=1e-6)
    assert lines[2].get_label() == "Optimism failed"
