"""A sweep's spec with its compilation groups: what every worker is sent once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.backends import devices
from qjax.backends.base import Backend
from qjax.backends.devices import Device
from qjax.backends.recording import Now, Record
from qjax.backends.state import Run
from qjax.ir import digests
from qjax.sweeps.compilation_groups import CompilationGroup
from qjax.sweeps.offline_phase import OfflinePhase
from qjax.sweeps.run_setup import BatchInputs, compute_run_shapes
from qjax.sweeps.shared_tables import find_shared_tables
from qjax.sweeps.sweep_spec import SweepSpec

TRUST_METRIC = "trusts_envelope"


class RecordSpec(NamedTuple):
    """The metrics other than regret that the runs of a group produce."""

    shapes: dict[str, jax.ShapeDtypeStruct]  # for one run at one checkpoint
    digest: str  # of the sweep's `record`, or "" without one


class DevicePool:
    """The devices of this process, and the number of tasks on each."""

    def __init__(self) -> None:
        self.devices = devices.list_local_devices()
        self.host = devices.get_host_device()
        self._task_counts = Counter[Device]()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["DevicePool"], tuple[()]]:
        return DevicePool, ()  # a worker lists its own devices

    @property
    def has_gpu(self) -> bool:
        return not self.devices[0].is_cpu

    def get_default(self, backend: Backend) -> Device:
        return self.host if backend.uses_host else self.devices[0]

    @contextmanager
    def acquire(self, backend: Backend, preferred: str | None) -> Iterator[Device]:
        """Use the device with the fewest tasks. The one named `preferred` wins a tie."""

        def get_cost(device: Device) -> tuple[int, bool]:
            return self._task_counts[device], str(device.handle) != preferred

        with self._lock:
            device = min([self.host] if backend.uses_host else self.devices, key=get_cost)
            self._task_counts[device] += 1
        try:
            with devices.use_device(device):
                yield device
        finally:
            with self._lock:
                self._task_counts[device] -= 1


class _ShapeCache(dict[int, BatchInputs]):
    """The result of `compute_run_shapes`, by group index."""

    def __reduce__(self) -> tuple[Callable[[], "_ShapeCache"], tuple[()]]:
        return _ShapeCache, ()  # a run's pytree structure may hold code that cannot be pickled


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a worker needs to run any batch of a sweep.

    Attributes:
        spec: that of the sweep.
        groups: a partition of its cases.
        offline: provides the logs and envelopes of its runs.
        records: one for each group.
        checkpoint_episodes: the checkpoints to simulate. They are the spec's, unless it extends a
            saved sweep, whose checkpoints then come first.
        device_pool: that of the process which holds this copy.
    """

    spec: SweepSpec
    groups: list[CompilationGroup]
    offline: OfflinePhase
    records: list[RecordSpec]
    checkpoint_episodes: np.ndarray
    device_pool: DevicePool = field(default_factory=DevicePool)
    _shapes: _ShapeCache = field(default_factory=_ShapeCache)

    def count_checkpoints(self, completed_episode_count: int) -> int:
        """Count the checkpoints up to and including this episode."""
        episode = np.int32(completed_episode_count)
        return int(np.searchsorted(self.checkpoint_episodes, episode, "right"))

    def get_run_shapes(self, group_index: int) -> BatchInputs:
        """Return the shapes of one run of a group."""
        if group_index not in self._shapes:
            group = self.groups[group_index]
            with devices.use_device(self.device_pool.host):
                shapes = compute_run_shapes(self.offline, group)
            self._shapes[group_index] = shapes
        return self._shapes[group_index]


def build_job(spec: SweepSpec, groups: list[CompilationGroup]) -> Job:
    """Build the job of a sweep with no saved checkpoints. This traces its `record`."""
    job = Job(
        spec=spec,
        groups=groups,
        offline=OfflinePhase(spec=spec, tables=find_shared_tables(spec, groups)),
        records=[],
        checkpoint_episodes=spec.checkpoint_episodes,
    )
    return replace(job, records=[_build_record_spec(job, index) for index in range(len(groups))])


def _build_record_spec(job: Job, group_index: int) -> RecordSpec:
    shapes = {}
    if job.groups[group_index].traits.tests_envelope:
        shapes[TRUST_METRIC] = jax.ShapeDtypeStruct((), bool)
    if job.spec.record is None:
        return RecordSpec(shapes, digest="")
    with devices.use_device(job.device_pool.host):
        traced = _trace_record(job.spec.record, job.get_run_shapes(group_index).run)
    return traced._replace(shapes=shapes | traced.shapes)


def _trace_record(record: Record, run: Run) -> RecordSpec:
    def call_record(run: Run, episode: Array) -> dict[str, Array]:
        return flatten_records(jax.tree.map(jnp.asarray, record(Now(run, episode))))

    shapes = jax.eval_shape(call_record, run, np.int32(0))
    function_digest = digests.digest_function(call_record, run, np.int32(0))
    return RecordSpec(shapes, digest=digests.digest_tree([function_digest, *shapes]))


def flatten_records(records: object) -> dict[str, Array]:
    """Name each leaf of a pytree by its path, or "recorded" if the pytree is one array."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="_") or "recorded": leaf
        for path, leaf in jax.tree.leaves_with_path(records)
    }
