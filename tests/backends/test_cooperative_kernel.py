"""The cooperative kernel in the emulator. `test_conformance.py` compares its results."""

import inspect
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from cases import ConstantAgent, emulate_gpu, make_keys, make_ragged_mdp, use_host
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax.backends import gpu
from qjax.backends.gpu.cooperative import kernel
from qjax.backends.gpu.cooperative.backend import EMULATOR
from qjax.backends.gpu.simt import emulation, launching
from qjax.backends.gpu.simt.faults import Fault
from qjax.backends.gpu.simt.language import Table, ThreadGroup, run_if
from qjax.backends.run_benchmark import benchmark_run
from qjax.backends.stored_paths import list_uncompensated_leaves
from qjax.backends.xla.backend import XLA
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import initialize_run
from qjax.backends.xla.executors import build_executor

MDP = qjax.envs.random_dense(0, 3, 2, 2)
BARRIER_SITES = [
    (path.name, number)
    for path in sorted(Path(gpu.__file__).parent.rglob("*.py"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"(group|self)\.barrier\(\)", line)
]


def set_up_batch(mdp, agent, run_count, replan=None):
    executor = build_executor(agent, mdp.shape, mdp.random_rewards, replan)

    def set_up(keys):
        environment = EnvironmentTables.from_mdp(mdp, uses_epochs=replan is not None)
        run = jax.vmap(lambda key: initialize_run(key, mdp, executor, 1000), out_axes=-1)(keys)
        return jax.tree.map(lambda x: x[..., None], environment), run

    return jax.jit(set_up)(make_keys(run_count))


def find_needed_barriers(mdp, agent, replan, monkeypatch):
    """Return the sites whose removal is a race. Warp k skips site k, and the last skips none."""
    runs_per_team = 32 // mdp.size.states
    skipped_sites = np.repeat(np.arange(len(BARRIER_SITES) + 1, dtype=np.int32), runs_per_team)
    skipped_site = Table((), np.int32, is_cold=True)
    environment, run = set_up_batch(mdp, agent, len(skipped_sites), replan)
    layout = EMULATOR.choose_layout(mdp.size, len(skipped_sites), run.executor.traits)
    layout, found = layout._replace(samples_trajectories=True), []

    def skip_barrier(group, barrier=ThreadGroup.barrier):
        caller = inspect.currentframe().f_back
        site = BARRIER_SITES.index((Path(caller.f_code.co_filename).name, caller.f_lineno))
        run_if(skipped_site[()] != site, lambda: barrier(group))

    def launch_kernel(built, contents, *arguments, launch=launching.launch_kernel):
        return launch(built, contents | {skipped_site: skipped_sites}, *arguments)

    def execute(built, inputs):
        state, faults = emulation.emulate_kernel(built, inputs)
        found.append(faults)
        return state

    @jax.jit
    def find_faults(episodes):
        kernel.advance_runs(environment, run, 0, episodes[None], layout, "average", execute)
        return found.pop()[: len(skipped_sites)].reshape(len(BARRIER_SITES) + 1, -1)

    with monkeypatch.context() as patch:
        patch.setattr(ThreadGroup, "barrier", skip_barrier)
        patch.setattr(launching, "launch_kernel", launch_kernel)
        faults = np.bitwise_or.reduce(np.hstack([find_faults(0), find_faults(500)]), 1)
    assert faults[-1] == 0
    return {site for site, x in zip(BARRIER_SITES, faults, strict=False) if x & Fault.DATA_RACE}


@pytest.mark.slow
def test_emulator_detects_removal_of_any_barrier(monkeypatch):
    rng = np.random.default_rng(0)
    mdp = qjax.MDP(rng.dirichlet([1, 1, 1], (3, 1)), rng.random((3, 1)), horizon=3)
    v, q = np.zeros((4, 3)), np.zeros(mdp.shape)
    envelope = qjax.Envelope(v, v, q, q, "sharp")  # false, so that some thread reports a violation
    agent = qjax.agents.tight_q_shaping(envelope, stationary=True)
    needed = find_needed_barriers(mdp, agent, 1.0, monkeypatch)
    needed |= find_needed_barriers(mdp, qjax.agents.q_learning(), None, monkeypatch)
    assert needed == set(BARRIER_SITES)


@pytest.mark.slow
@pytest.mark.exhaustive_cases("epochs")
@pytest.mark.parametrize(
    ("replan", "episodes"), [(None, 40), (1.0, 10**5)], ids=["episodes", "epochs"]
)
def test_counts_stay_exact_beyond_float32(replan, episodes):
    environment, run = set_up_batch(MDP, qjax.agents.ucbvi(), 3, replan)
    state = run.run_state.agent_state
    before = state.counts.transitions + np.int32([[[[2**24 - 3, 2**29 + 1, 2**30 - 2**18]]]])
    replace_counts = jax.vmap(type(run.executor).replace_counts, -1, -1)
    state = jax.jit(replace_counts)(run.executor, state, state.counts._replace(transitions=before))
    run = run.with_state(run.run_state._replace(agent_state=state))
    layout = EMULATOR.choose_layout(MDP.size, 3, run.executor.traits)
    advance = jax.jit(partial(EMULATOR.advance_runs, layout=layout, start="average"))
    after, _ = advance(environment, run, 0, np.int32([episodes]))
    added = (after.agent_state.counts.transitions - before).sum((1, 2))
    completed = episodes if replan is None else after.epoch.first_episode
    assert np.min(completed) > episodes / 3
    assert_array_equal(added, np.broadcast_to(completed, added.shape))


def compute_bonus(pair, values):
    """Use a vector that varies with the pair, an infinity, and more than arithmetic."""
    spread = abs(values - pair.mean(values)).max() + pair.mean(1 / pair.next_visits)
    bonus = 0.05 * jnp.tanh(spread) * (pair.n + 1) ** -0.4 * jnp.log1p(pair.episode)
    return jnp.where(pair.episode > 2000, jnp.nan, bonus)


@pytest.mark.slow
def test_run_with_own_bonus_matches_xla_and_reports_nan():
    agent = qjax.agents.optimistic(compute_bonus)

    def simulate_run(key, engine):
        result = qjax.run(key, MDP, agent, 2001, checkpoints=[5, 2000, 2001], engine=engine)
        return result.regret

    actual, expected = (
        jax.jit(jax.vmap(partial(simulate_run, engine=engine)))(make_keys(4))
        for engine in ("emulate", "xla")
    )
    assert (expected[:, 1] > 0).all()
    assert np.isnan(expected[:, 2]).all()
    assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(1, 3, 2), (2, 1, 1), (7, 2, 6), (3, 33, 2), (3, 300, 2, 3)])
@pytest.mark.parametrize("replan", [None, 0.5])
def test_state_matches_xla_from_random_counts_in_global_memory(shape, replan):
    build_mdp = qjax.envs.random_dense if len(shape) == 3 else qjax.envs.random_sparse
    mdp = build_mdp(0, *shape)
    environment, run = set_up_batch(mdp, qjax.agents.ucbvi(rule="sharp"), 2, replan)
    randomize = jax.vmap(type(run.executor).randomize_counts, (-1, -1, 0), -1)
    agent_state = jax.jit(randomize)(run.executor, run.run_state.agent_state, make_keys(2))
    run = run.with_state(run.run_state._replace(agent_state=agent_state))

    def advance(backend):
        layout = XLA.choose_layout(mdp.size, 2, run.executor.traits)
        advance_runs = partial(backend.advance_runs, layout=layout, start="realised")
        return jax.jit(advance_runs)(environment, run, 0, np.int32([20, 20, 60]))[0]

    with emulate_gpu(shared_memory=0):
        actual, expected = (list_uncompensated_leaves(advance(x)) for x in (EMULATOR, XLA))
    for actual_table, expected_table in zip(actual, expected, strict=True):
        is_count = np.issubdtype(expected_table.dtype, np.integer)
        assert_allclose(actual_table, expected_table, rtol=0 if is_count else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["ragged", "padded"])
@pytest.mark.parametrize("agent_name", ["ucbvi_bernstein", "tight_q_shaping"])
def test_validator_accepts_emulator_on_tables_with_padding(layout, agent_name):
    mdp = make_ragged_mdp(1, horizon=3, hub_size=12)
    mdp = mdp if layout == "ragged" else mdp.with_slots(12)
    steps_left = np.arange(3, -1, -1.0)[:, None]
    v, q = np.ones((4, 100)) * steps_left, np.ones(mdp.shape) * steps_left[:-1, None]
    agent = qjax.agents.ucbvi_bernstein()
    if agent_name == "tight_q_shaping":  # no counts contradict this envelope
        agent = qjax.agents.tight_q_shaping(qjax.Envelope(v, 0 * v, q, 0 * q, "sharp"))
    executor = build_executor(agent, mdp.shape, random_rewards=False)
    assert benchmark_run(EMULATOR, mdp, executor, "average").error_message is None


@pytest.mark.exhaustive
def test_sweep_over_mdps_with_record_matches_xla():
    mdps = [qjax.envs.layered(seed, 3, 2, 2, stage_rewards=(0, 1)) for seed in (1, 2)]
    options = {"K": 500, "seeds": 3, "episodes": 500, "bonus_scale": 0.01, "workers": 1}
    options |= {"checkpoints": 4, "record": lambda snapshot: snapshot.visits}
    actual, expected = (qjax.sweep(mdps, engine=x, **options) for x in ("emulate", "xla"))
    assert actual.engine == "emulate"
    xr.testing.assert_allclose(actual.regret, expected.regret)
    xr.testing.assert_equal(actual.recorded, expected.recorded)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (ConstantAgent(0), "subclasses of Agent"),
        (qjax.agents.optimistic(lambda pair, values: jnp.sort(values)[0]), "elementwise"),
        (qjax.agents.optimistic(lambda pair, values: pair.n % 2), "remainder"),
        (qjax.agents.psrl(), "needs an NVIDIA GPU"),
    ],
    ids=["subclass", "sort", "remainder", "device"],
)
def test_run_names_what_cooperative_kernel_does_not_support(agent, message):
    with use_host(), pytest.raises(ValueError, match=message):
        qjax.run(jax.random.key(0), MDP, agent, 10, engine="cooperative")
