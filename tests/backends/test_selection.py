"""How `engine="auto"` selects a back end on a machine with a GPU, which a CPU emulates."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
import xarray as xr
from cases import make_keys, use_host
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax.backends import benchmark_cache, devices
from qjax.backends.executor import Traits
from qjax.backends.gpu.cooperative.backend import CooperativeBackend
from qjax.backends.gpu.simt import emulation, mosaic
from qjax.backends.xla.episode import simulate_episode
from qjax.sweeps import benchmarking

MDP = qjax.envs.random_dense(0, 2, 2, 2)
SETTINGS = {"agents": "ucbvi", "seeds": 4, "episodes": 2000, "checkpoints": 2, "bonus_scale": 0.1}
COMPILE_ERROR = "failed to compile or run (RuntimeError: ptxas exited with an error)"


def advance_correctly(environment, run, first_episode, end_episode, start, interpret):
    def advance_episode(index, run_state):
        return simulate_episode(environment, run._replace(run_state=run_state), index, start)

    return lax.fori_loop(first_episode, end_episode, advance_episode, run.run_state)


def advance_with_wrong_streams(environment, run, *arguments, **options):
    return advance_correctly(
        environment, run._replace(streams=run.streams + 1), *arguments, **options
    )


def advance_with_wrong_regret(environment, *arguments, **options):
    evaluator = environment.regret_evaluator
    evaluator = replace(evaluator, gaps=1.1 * evaluator.gaps)
    return advance_correctly(
        environment._replace(regret_evaluator=evaluator), *arguments, **options
    )


def raise_compile_error(*_, **__):
    raise RuntimeError("ptxas exited with an error\nand a long report")


@pytest.fixture
def install_gpu(monkeypatch):
    """Return a function that installs a GPU, given each back end's seconds per episode.

    That function returns the list of the back ends that have been timed.
    """
    timed = []

    def install(kernel=advance_correctly, /, capability=(8, 0), **seconds_per_episode):
        kind = f"GPU with {kernel.__name__}"  # JAX's caches distinguish GPUs by this
        cpu = devices.describe_device(jax.devices("cpu")[0])
        gpu = cpu._replace(kind=kind, is_cpu=False, capability=capability)
        monkeypatch.setattr(devices, "list_local_devices", lambda: [gpu])
        monkeypatch.setattr(
            "qjax.backends.gpu.kernel", SimpleNamespace(advance_runs=kernel), raising=False
        )

        monkeypatch.setattr(mosaic, "execute_on_gpu", emulation.execute_in_emulator)
        if "cooperative" not in seconds_per_episode:  # its emulation is slow to compile
            monkeypatch.setattr(CooperativeBackend, "find_unsupported_reason", lambda *_: "skipped")

        def measure_seconds(job, batch):
            timed.append(batch.backend.name)
            return seconds_per_episode[batch.backend.name]

        monkeypatch.setattr(benchmarking, "measure_seconds_per_plan", measure_seconds)
        return timed

    return install


@pytest.fixture(scope="module")
def expected_regret():
    with use_host():
        return qjax.sweep(MDP, **SETTINGS, engine="host").regret


def run_sweep(**changes):
    return qjax.sweep(MDP, **SETTINGS | changes, workers=1)


def clear_benchmarks_in_memory():
    """Leave only the cache's files, as in a new process."""
    benchmark_cache._results.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "engine", "expected_timed"),
    [
        ({"host": 1e-9}, "host", ["host"]),  # finished before a GPU has compiled
        ({"host": 1, "kernel": 1e-9}, "kernel", ["host", "kernel"]),
        ({"host": 1, "kernel": 1, "xla": 0.1}, "xla", ["host", "kernel", "xla"]),
        (
            {"host": 1, "kernel": 1, "cooperative": 1e-9},
            "cooperative",
            ["host", "kernel", "cooperative"],
        ),
        ({"host": 0.1, "kernel": 1, "xla": 1}, "host", ["host", "kernel", "xla"]),
        ({"host": 1, "xla": 0.1, "capability": (7, 5)}, "xla", ["host", "xla"]),
    ],
    ids=["short job", "kernel", "xla", "cooperative", "host", "old GPU"],
)
def test_sweep_selects_fastest_backend_and_caches_timings(
    expected_regret, install_gpu, gpu, engine, expected_timed, caplog
):
    timed = install_gpu(**gpu)
    result = run_sweep()
    assert (result.engine, timed, caplog.text) == (engine, expected_timed, "")
    assert_allclose(result.regret, expected_regret, rtol=1e-5)
    clear_benchmarks_in_memory()
    assert (run_sweep().engine, timed) == (engine, expected_timed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (advance_with_wrong_streams, "disagrees with the CPU on the counts"),
        (advance_with_wrong_regret, "disagrees with the CPU on the values"),
        (raise_compile_error, COMPILE_ERROR),
    ],
    ids=["counts", "values", "compile error"],
)
def test_sweep_falls_back_from_faulty_kernel_with_one_log_line(
    expected_regret, install_gpu, kernel, reason, caplog
):
    install_gpu(kernel, host=1, xla=0.1)
    result = run_sweep()
    assert result.engine == "xla"
    assert_allclose(result.regret, expected_regret, rtol=1e-5)
    (line,) = caplog.messages
    assert reason in line
    assert "\n" not in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "engine", "reasons"),
    [(advance_correctly, "kernel", []), (raise_compile_error, "xla", [COMPILE_ERROR])],
    ids=["valid", "compile error"],
)
def test_run_under_vmap_uses_kernel_only_if_valid(install_gpu, kernel, engine, reasons, caplog):
    def run(key, mdp):
        return qjax.run(key, mdp, qjax.agents.ucbvi(c1=0.1, c2=0.1), 300)

    with use_host():
        expected_visits = [run(key, MDP).visits for key in make_keys(3)]
    install_gpu(kernel)
    result = jax.jit(jax.vmap(run, (0, None)))(make_keys(3), MDP)
    assert result.engine == engine
    assert_array_equal(result.visits, expected_visits)
    assert all(reason in line for reason, line in zip(reasons, caplog.messages, strict=True))


@pytest.mark.slow
def test_saved_sweep_keeps_its_backend_while_supported(install_gpu, monkeypatch, tmp_path, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(benchmark_cache, "get_directory", lambda: tmp_path / "first machine")
        install_gpu(host=1, kernel=1e-9)
        assert run_sweep(out=tmp_path / "out").engine == "kernel"
    clear_benchmarks_in_memory()
    install_gpu(host=1e-9, kernel=1)
    assert run_sweep(seeds=5, out=tmp_path / "out").engine == "kernel"
    install_gpu(capability=(7, 5), host=1e-9)
    assert run_sweep(seeds=6, out=tmp_path / "out").engine == "host, kernel"
    assert "the saved runs, but cannot be used" in caplog.text
    assert xr.load_dataset(tmp_path / "out/result.nc").engine == "host, kernel"


@pytest.mark.slow
def test_sweep_repeats_benchmark_if_cache_file_is_corrupt(install_gpu):
    timed = install_gpu(host=1e-9)
    run_sweep()
    (path,) = benchmark_cache.get_directory().iterdir()
    assert json.loads(path.read_text())["format_version"] == 2
    path.write_text("{")
    clear_benchmarks_in_memory()
    run_sweep()
    assert timed == ["host", "host"]


def test_measure_seconds_per_plan_excludes_call_overhead(monkeypatch):
    def make_batch(completed_episode_count):
        return SimpleNamespace(completed_episode_count=completed_episode_count, group=0)

    def run_task(job, batch, episodes):
        batch = make_batch(batch.completed_episode_count + episodes)
        return SimpleNamespace(batch=batch, episodes=episodes, seconds=1e-3 + 1e-6 * episodes)

    monkeypatch.setattr(benchmarking.run_batches, "run_task", run_task)
    groups = [SimpleNamespace(traits=Traits())]
    job = SimpleNamespace(spec=SimpleNamespace(episodes=10**9), groups=groups)
    assert_allclose(benchmarking.measure_seconds_per_plan(job, make_batch(1)), 1e-6, rtol=0.03)
