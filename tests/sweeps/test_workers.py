import logging
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import xarray as xr
from distributed import Client, LocalCluster

import qjax
from qjax.sweeps.metric_tables import MetricTables

pytestmark = pytest.mark.slow

SETTINGS = {"agents": ["ucbvi", "q_shaping"], "K": [900], "seeds": 100, "episodes": 200_000}


@pytest.fixture(scope="module")
def expected(mdp):
    return qjax.sweep(mdp, **SETTINGS).regret


def test_sweep_survives_the_loss_of_a_worker(mdp, expected, tmp_path, monkeypatch):
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        pids = client.run(os.getpid)
        add_task_result = MetricTables.add_task_result
        killed = threading.Event()

        def kill_a_busy_worker():
            while not (busy := [w for w, tasks in client.processing().items() if tasks]):
                time.sleep(0.005)
            os.kill(pids[busy[0]], signal.SIGKILL)
            killed.set()

        def add_and_kill(tables, task):
            if not tables.devices:
                threading.Thread(target=kill_a_busy_worker, daemon=True).start()
            add_task_result(tables, task)

        monkeypatch.setattr(MetricTables, "add_task_result", add_and_kill)
        actual = qjax.sweep(mdp, **SETTINGS, client=client, out=tmp_path)
        assert killed.is_set()
        assert set(client.run(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE").values()) == {"false"}
        xr.testing.assert_equal(actual.regret, expected)
        monkeypatch.undo()
        more = qjax.sweep(
            mdp, **SETTINGS | {"seeds": 130}, client=cluster.scheduler_address, out=tmp_path
        )
    xr.testing.assert_equal(more.regret.isel(seed=slice(100)), expected)


@pytest.fixture
def empty_cluster():
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    with LocalCluster(n_workers=0, dashboard_address=None, **options) as cluster:
        yield cluster


@pytest.fixture
def set_waiting_callback():
    """A function that sets the callback for when a sweep logs that it waits for workers."""
    logger, handler = logging.getLogger("qjax"), logging.Handler()
    logger.addHandler(handler)
    yield lambda action: setattr(handler, "emit", lambda record: action())
    logger.removeHandler(handler)


def run_short_sweep(mdp, client=None, **options):
    return qjax.sweep(mdp, "ucbvi", seeds=1, episodes=500, client=client, **options)


def test_sweep_warns_and_waits_on_a_cluster_without_workers(
    mdp, empty_cluster, set_waiting_callback, caplog
):
    set_waiting_callback(lambda: empty_cluster.scale(1))
    actual = run_short_sweep(mdp, empty_cluster.scheduler_address, record=lambda now: now.visits)
    assert caplog.messages.count("The Dask cluster has no workers. Waiting for one.") == 1
    xr.testing.assert_equal(actual, run_short_sweep(mdp, record=lambda now: now.visits))


def test_sweep_reports_a_closed_cluster(mdp, empty_cluster):
    with Client(empty_cluster) as client:
        empty_cluster.close()
        for handle in (client, empty_cluster):
            with pytest.raises(ConnectionError, match=r"Dask cluster.* closed") as caught:
                run_short_sweep(mdp, handle)
            assert caught.value.__suppress_context__


def test_sweep_saves_its_work_when_the_cluster_closes(mdp, empty_cluster, monkeypatch, tmp_path):
    add_task_result = MetricTables.add_task_result

    def add_and_close(tables, task):
        add_task_result(tables, task)
        empty_cluster.close()

    monkeypatch.setattr(MetricTables, "add_task_result", add_and_close)
    empty_cluster.scale(1)
    with (
        Client(empty_cluster.scheduler_address) as client,
        pytest.raises(ConnectionError, match="Dask cluster is closed"),
    ):
        qjax.sweep(mdp, "ucbvi", seeds=1, episodes=10**9, client=client, out=tmp_path)
    assert list(tmp_path.glob("pieces/*.npz"))


def test_sweep_on_a_cluster_propagates_other_errors(mdp, empty_cluster, tmp_path):
    empty_cluster.scale(1)
    (tmp_path / "taken").touch()
    with pytest.raises(FileExistsError):
        run_short_sweep(mdp, empty_cluster.scheduler_address, out=tmp_path / "taken")


@pytest.mark.exhaustive
def test_sweep_uses_every_local_device(expected, tmp_path):
    code = f"""
import sys, jax, qjax
jax.config.update("jax_num_cpu_devices", 3)
qjax.sweep(qjax.envs.layered(42), **{SETTINGS}, out=sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    actual = xr.load_dataset(tmp_path / "result.nc")
    assert len(actual.devices.split(", ")) == 3
    xr.testing.assert_equal(actual.regret, expected)
