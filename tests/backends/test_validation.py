"""The validator finds faults in the formulas, and accepts a GPU's rounding."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import get_float64_tables, make_keys

import qjax
from qjax.backends import batching, validation
from qjax.backends.xla.backend import XLA
from qjax.backends.xla.episode import initialize_run
from qjax.backends.xla.executors import build_executor

MODELS = {
    "small": partial(qjax.envs.layered, 42),
    "dense": partial(qjax.envs.layered, 42, 10, 20, 3),
    "sparse": partial(qjax.envs.random_sparse, 0, 10, 100, 4),
}

CASES_IN_CI = {("dense", "paper"), ("sparse", "sharp")}


def make_envelope(mdp, rule, q_margin):
    v, q = oracle.values(*get_float64_tables(mdp)[:2])
    return qjax.Envelope(v + 0.1, v - 0.1, q + q_margin, q - 0.1, rule)


def drop_last_stage_update(before, after):
    counts = after.agent_state.counts
    transitions = counts.transitions.at[-1].set(before.agent_state.counts.transitions[-1])
    agent_state = after.agent_state._replace(counts=counts._replace(transitions=transitions))
    return after._replace(agent_state=agent_state)


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        pytest.param(
            model,
            rule,
            marks=pytest.mark.slow if (model, rule) in CASES_IN_CI else pytest.mark.exhaustive,
        )
        for model in ("small", "dense", "sparse")
        for rule in ("paper", "reference", "sharp")
    ],
)
def test_find_validation_error_detects_each_fault(model, rule):
    mdp = MODELS[model]()
    run_keys = make_keys(validation.get_run_count(mdp.size))
    options = batching.RunOptions("average", XLA, None)

    def make_executor(bonus_scale=1.0, q_margin=0.1):
        envelope = make_envelope(mdp, rule, q_margin)
        agent = qjax.agents.q_shaping(envelope, c1=2 * bonus_scale, c2=14 / 3 * bonus_scale)
        return build_executor(agent, mdp.shape, random_rewards=False)

    def simulate(executor, state, episodes):
        def simulate_run(key, state):
            inputs = batching.RunInputs(key, mdp, executor, state)
            return batching.simulate_run(inputs, np.int32([0, episodes]), options)[0]

        return jax.vmap(simulate_run, (0, -1), -1)(run_keys, state)

    reference = partial(simulate, make_executor())
    runs = jax.jit(jax.vmap(initialize_run, (0, None, None, None), -1))(
        run_keys, mdp, make_executor(), 1
    )
    validate = partial(validation.find_validation_error, runs, mdp.size, simulate_on_host=reference)
    assert validate(partial(simulate, make_executor(bonus_scale=1 + 5e-7))) is None
    assert validate(partial(simulate, make_executor(bonus_scale=1.1)))
    assert validate(partial(simulate, make_executor(q_margin=0.11)))
    assert validate(lambda state, count: drop_last_stage_update(state, reference(state, count)))


COUNTS, VALUES = np.ones((5, 100), np.int32), np.random.default_rng(0).random((3, 100))


def test_find_long_run_error_accepts_rounding_and_few_diverged_runs():
    has_diverged = np.arange(100) < 10
    actual = [COUNTS + has_diverged, VALUES * np.where(has_diverged, 2, 1.002)]
    assert validation.find_long_run_error(actual, [COUNTS, VALUES]) is None


def test_find_long_run_error_detects_nan():
    assert "values" in validation.find_long_run_error([COUNTS, np.nan * VALUES], [COUNTS, VALUES])
