"""What the XLA back end assumes of XLA's compiler for CPUs."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from cases import make_keys
from jax import lax
from numpy.testing import assert_array_equal

import qjax
from qjax.backends.xla.arrays import fusion
from qjax.utils.limits import get_core_count

EPISODES = 5000
requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA:CPU")


def test_compile_as_one_kernel_does_not_alias_buffer_of_earlier_loop():
    def add_rows(table, rows, count):
        def add_row(k, table):
            return lax.dynamic_update_index_in_dim(table, table[k] + rows[k], k, 0)

        return lax.fori_loop(0, count, add_row, table)

    @jax.jit
    def add_to_zeros(row, count):
        ones, twos = lax.map(lambda _: (row, 2 * row), jnp.arange(3))
        return fusion.compile_as_one_kernel(add_rows)(jnp.zeros((3, 4)), ones + twos, count)

    assert_array_equal(add_to_zeros(jnp.ones(4), 3), 3)


def count_profiler_events(mdp, agent, run_count, directory):
    run_keys = make_keys(run_count)
    run = jax.jit(jax.vmap(lambda key: qjax.run(key, mdp, agent, EPISODES, checkpoints=1).regret))
    run(run_keys).block_until_ready()
    with jax.profiler.trace(directory):
        run(run_keys).block_until_ready()
    (path,) = directory.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    return sum(len(list(line.events)) for plane in planes for line in plane.lines)


@requires_cpu
@pytest.mark.slow
@pytest.mark.parametrize(("states", "run_count"), [(3, 64), (20, 1)])
def test_episode_loop_is_one_kernel(states, run_count, tmp_path):
    mdp = qjax.envs.layered(0, states=states)
    assert count_profiler_events(mdp, qjax.agents.ucbvi(), run_count, tmp_path) < EPISODES / 2


@requires_cpu
@pytest.mark.exhaustive
def test_count_profiler_events_detects_unfused_loop(tmp_path):
    agent = qjax.agents.optimistic(lambda pair, values: jnp.sort(values)[1] / pair.n)
    assert count_profiler_events(qjax.envs.layered(0, horizon=3), agent, 1, tmp_path) > EPISODES


@pytest.mark.slow
@pytest.mark.skipif(get_core_count() < 2, reason="XLA keeps every kernel on one core")
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="earlier versions keep every kernel")
def test_episode_loop_of_large_model_is_one_kernel_on_several_cores():
    def is_kernel_split(setup_statement):
        program = f"""
import jax, qjax
from qjax.backends.xla.arrays import fusion
{setup_statement}
qjax.run(jax.random.key(0), qjax.envs.random_dense(0, 10, 47, 10), qjax.agents.ucbvi(), 1)
"""
        logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "thunk_emitter=3"}
        variables = os.environ | logging | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-c", program]
        process = subprocess.run(command, env=variables, capture_output=True, check=True)
        return b"executes independent kernels" in process.stderr

    assert is_kernel_split("fusion.BODIES = {}")
    assert not is_kernel_split("")
