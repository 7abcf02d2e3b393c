"""The back end of ordinary JAX operations, which serves every agent on every device."""

import math
from dataclasses import dataclass

from jax import Array

from qjax.backends.batch_layout import BatchLayout, compute_gpu_batch_size
from qjax.backends.executor import Traits
from qjax.backends.state import CheckpointMetrics, Run, RunState
from qjax.backends.xla import loop
from qjax.backends.xla.arrays import fusion, lanes
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.model.mdp import MDP, Size

# A wide setup amortises the cost of a call, until its tables leave the cache.
MAX_SETUP_LANES = 2048
MAX_SETUP_TRANSITIONS = 2**19  # of all lanes


@dataclass(frozen=True)
class XlaBackend:
    name: str
    uses_host: bool

    def find_unsupported_reason(self, mdp: MDP, traits: Traits) -> str | None:
        return None

    def choose_layout(
        self, size: Size, run_count: int, traits: Traits, workers_per_device: int = 1
    ) -> BatchLayout:
        is_small = lanes.fits_in_lanes(size.states, size.actions)
        if not fusion.is_on_cpu():
            width = compute_gpu_batch_size(size, run_count, traits, workers_per_device)
            return BatchLayout(width, in_lanes=is_small)
        # A lane costs about this fraction of a run by itself, whether or not it is in use.
        lane_cost = (size.states**2 * size.actions + 10) / (lanes.MAX_TRANSITIONS + 10)
        narrow_batch_count = math.ceil(run_count / lanes.NARROW)
        if not is_small or lane_cost * lanes.NARROW * narrow_batch_count > run_count:
            return BatchLayout(
                1, in_lanes=False, samples_trajectories=traits.uses_epochs and not is_small
            )
        is_wide = traits.is_fusible and narrow_batch_count % 2 == 0
        return BatchLayout(lanes.WIDE if is_wide else lanes.NARROW, in_lanes=True)

    def advance_runs(
        self,
        environment: EnvironmentTables,
        run: Run,
        completed_episode_count: Array,
        checkpoint_episodes: Array,
        layout: BatchLayout,
        start: str,
    ) -> tuple[RunState, CheckpointMetrics]:
        return loop.simulate_batch(
            environment, run, completed_episode_count, checkpoint_episodes, layout, start
        )


def get_setup_batch_size(size: Size) -> int:
    """Return how many runs a sweep sets up in one call. It must not depend on the sweep's size."""
    if not lanes.fits_in_lanes(size.states, size.actions):
        return 1
    return max(lanes.NARROW, _count_setup_lanes(size))


def get_log_batch_size(mdp: MDP) -> int:
    """Return how many logs a sweep draws in one call. Any dense model's are drawn in lanes."""
    lane_count = _count_setup_lanes(mdp.size) if mdp.successors is None else 1
    return max(lane_count, get_setup_batch_size(mdp.size))


def _count_setup_lanes(size: Size) -> int:
    """Return the largest power of two that is within both limits, or else 1."""
    lane_count = min(MAX_SETUP_LANES, max(1, MAX_SETUP_TRANSITIONS // size.transitions()))
    return 1 << lane_count.bit_length() - 1


XLA = XlaBackend("xla", uses_host=False)
HOST = XlaBackend("host", uses_host=True)
