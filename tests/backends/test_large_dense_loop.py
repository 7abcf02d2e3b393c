"""Float16 counts and deferred regret, which serve large dense models, change no bit of a run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qjax
from qjax.backends.batch_layout import BatchLayout
from qjax.backends.xla import loop
from qjax.backends.xla.arrays import reductions
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import initialize_run
from qjax.backends.xla.executors import build_executor
from qjax.backends.xla.executors.half_counts import MAX_EXACT_COUNT, HalfCounts

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA:CPU")

CHECKPOINTS = np.array([1, 1, 50, 3000, 150_001], np.int32)
EXHAUSTIVE = pytest.mark.exhaustive


def compute_late_nan_bonus(pair, values):
    return jnp.where(pair.n > 100, jnp.nan, 1 / pair.n)


@pytest.fixture(scope="module")
def mdp():
    return qjax.envs.random_dense(0, horizon=4, states=9, actions=2)


def simulate_both_ways(monkeypatch, mdp, agent, start):
    """Return the final state and the metrics, without and with both optimisations."""

    @jax.jit
    def set_up(mdp, agent):
        executor = build_executor(agent, mdp.shape, mdp.random_rewards)
        run = initialize_run(jax.random.key(0), mdp, executor, CHECKPOINTS[-1])
        return jax.tree.map(lambda x: x[..., None], (EnvironmentTables.from_mdp(mdp), run))

    def simulate(environment, run):
        layout = BatchLayout(1, in_lanes=False)
        simulate_batch = jax.jit(lambda *inputs: loop.simulate_batch(*inputs, layout, start))
        return simulate_batch(environment, run, np.int32(0), CHECKPOINTS)

    inputs = set_up(mdp, agent)
    expected = simulate(*inputs)
    monkeypatch.setattr(loop, "MIN_BYTES_FOR_HALF_COUNTS", 0)
    monkeypatch.setattr(loop, "MIN_STATES_FOR_DEFERRED_REGRET", 0)
    return expected, simulate(*inputs)


@pytest.mark.parametrize("start", ["realised", pytest.param("average", marks=EXHAUSTIVE)])
def test_planner_matches_plain_loop_beyond_float16_range(monkeypatch, mdp, start):
    expected, actual = simulate_both_ways(monkeypatch, mdp, qjax.agents.ucbvi(c2=0.1), start)
    max_counts = expected[0].agent_state.counts.transitions.max((1, 2))
    assert (max_counts > 2 * MAX_EXACT_COUNT).all()
    jax.tree.map(assert_array_equal, actual, expected)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["q_learning", "euler", "rlsvi", "psrl"])
def test_other_agents_match_plain_loop(monkeypatch, mdp, name):
    expected, actual = simulate_both_ways(monkeypatch, mdp, getattr(qjax.agents, name)(), "average")
    jax.tree.map(assert_array_equal, actual, expected)


@EXHAUSTIVE
def test_invalid_plan_makes_deferred_regret_nan(monkeypatch, mdp):
    agent = qjax.agents.optimistic(compute_late_nan_bonus)
    _, (_, metrics) = simulate_both_ways(monkeypatch, mdp, agent, "average")
    assert_array_equal(np.isnan(metrics.regret[:, 0]), CHECKPOINTS > 50)


def test_half_counts_are_not_read_if_conversion_is_skipped():
    counts = jnp.arange(8, dtype=jnp.int32).reshape(2, 2, 2)
    half = HalfCounts.from_integers(counts, episode_count=jnp.int32(1))
    assert_array_equal(half.read(jnp.float32, counts, stage=None), counts)


@pytest.mark.parametrize("length", [5, 70])
def test_have_difference_detects_each_index(length):
    zeros = np.zeros(length, np.int32)
    others = np.eye(length + 1, length, dtype=np.int32)
    actual = jax.jit(jax.vmap(lambda other: reductions.have_difference(zeros, other)))(others)
    assert_array_equal(actual, np.arange(length + 1) < length)
