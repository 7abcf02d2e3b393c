"""Logs and envelopes that runs share, and batches of many runs."""

from collections import Counter

import golden
import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from small_sweep import sweep

import qjax
from qjax.sweeps import cache, offline_phase
from qjax.sweeps.offline_phase import OfflinePhase
from qjax.sweeps.storage import shard_writer


@pytest.fixture
def computed(monkeypatch):
    """The number of logs that are drawn, and of envelopes that are fitted."""
    counts = Counter()

    def count_items(name, method):
        def compute_block(self, table, rows):
            counts[name] += len(rows)
            return method(self, table, rows)

        return compute_block

    monkeypatch.setattr(OfflinePhase, "_draw_block", count_items("logs", OfflinePhase._draw_block))
    monkeypatch.setattr(OfflinePhase, "_fit_block", count_items("fits", OfflinePhase._fit_block))
    return counts


@pytest.mark.parametrize(
    ("agents", "options", "expected"),
    [
        (["ucbvi"], {}, {}),
        (["ucbvi", "ucbvi_pooled"], {"K": [10, 20]}, {"logs": 4}),
        (["ucbvi", "q_shaping", "v_shaping"], {"K": 10}, {"logs": 2, "fits": 2}),
        (["q_shaping", "ucbvi_pooled"], {"K": 10, "delta": [0.1, 0.2]}, {"logs": 2, "fits": 4}),
    ],
)
def test_sweep_computes_each_log_and_envelope_once(mdp, computed, agents, options, expected):
    sweep(mdp, agents, **options)
    assert computed == expected


@pytest.mark.parametrize("agents", [["q_shaping"], ["q_shaping", "ucbvi_pooled"]])
def test_seed_has_the_log_and_envelope_of_collect(mdp, agents):
    seeds, sizes = range(7, 3007), [33, 20_001]
    job = golden.build_job(mdp, agents, K=sizes, seeds=seeds)
    rows = np.array([5999, 0, 1, 2047, 2048, 3000])  # of q_shaping's runs, in three blocks
    sweep_rows = job.spec.get_rows(np.flatnonzero(job.spec.cases["agent"] == 0)).ravel()[rows]
    logs = job.offline.get_logs(sweep_rows, len(rows))
    envelopes = job.offline.get_envelopes(sweep_rows, len(rows))
    for lane, row in enumerate(rows):
        key, _ = jax.random.split(jax.random.key(seeds[row % len(seeds)]))
        data = qjax.collect(key, mdp, sizes[row // len(seeds)])
        assert_array_equal(logs.split[..., lane], data.split_counts)
        if "ucbvi_pooled" in agents:
            assert_array_equal(logs.full_counts[..., lane], data.counts)
        expected = qjax.fit_envelope(data)
        for name in ("upper", "lower", "q_upper", "q_lower"):
            assert_array_equal(envelopes[name][..., lane], getattr(expected, name))


def test_agents_share_logs_that_exceed_the_cache(mdp, computed, monkeypatch):
    for module in (cache, offline_phase):
        monkeypatch.setattr(module, "CACHE_BYTES", 2**24)
    seed_count = 2**14
    options = {"K": 100, "episodes": 40, "bonus_scale": 0.01}
    result = sweep(mdp, ["q_shaping", "v_shaping"], seeds=seed_count, **options)
    assert computed == {"logs": seed_count, "fits": seed_count}
    seeds = [0, 63, 64, 2048, seed_count - 1]
    expected = sweep(mdp, ["q_shaping", "v_shaping"], seeds=seeds, **options)
    xr.testing.assert_equal(result.regret.sel(seed=seeds), expected.regret)


@pytest.mark.slow
def test_many_saved_runs_resume_from_bounded_shards(mdp, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "MAX_UNSAVED_BYTES", 2**16)
    options = {"K": 100, "rule": "sharp", "checkpoints": 1, "seeds": 4200}
    sweep(mdp, ["q_shaping"], episodes=20, out=tmp_path, **options)
    assert len(list(tmp_path.glob("pieces/finished-*"))) > 1
    options["seeds"] = range(4300, 100, -1)
    extended = sweep(mdp, ["q_shaping"], episodes=40, out=tmp_path, **options)
    expected = sweep(mdp, ["q_shaping"], episodes=40, **options)
    xr.testing.assert_equal(extended.regret.sel(episode=[40]), expected.regret)


def test_cache_evicts_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 16)
    arrays, misses = cache.ArrayCache(), []
    for key in "abacab":
        arrays.get_or_compute(key, lambda key=key: misses.append(key) or np.zeros(1))
    assert misses == list("abcb")


def test_cache_does_not_keep_an_error():
    arrays = cache.ArrayCache()
    with pytest.raises(ZeroDivisionError):
        arrays.get_or_compute("a", lambda: 1 / 0)
    assert arrays.get_or_compute("a", lambda: np.ones(1)) == 1
