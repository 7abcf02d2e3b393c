"""The kernel as a `Backend`."""

from dataclasses import dataclass
from functools import partial

from jax import Array

from qjax.backends.batch_layout import BatchLayout, compute_gpu_batch_size
from qjax.backends.executor import Traits
from qjax.backends.gpu.launch import WARPGROUP, find_device_reason
from qjax.backends.state import CheckpointMetrics, Run, RunState, scan_checkpoints
from qjax.backends.xla.arrays import lanes
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.model.mdp import MDP, Size

MAX_TRANSITIONS = 600  # beyond this a thread's state lives in memory, not in registers


@dataclass(frozen=True)
class KernelBackend:
    name: str
    is_interpreted: bool
    uses_host = False

    def find_unsupported_reason(self, mdp: MDP, traits: Traits) -> str | None:
        horizon, states, actions = mdp.shape
        if mdp.random_rewards or not traits.fits_kernel:
            return (
                "the kernel does not serve random rewards, agents that draw noise, subclasses of "
                "Agent, or formulas that need more than arithmetic, roots, log and exp"
            )
        if (
            not lanes.fits_in_lanes(states, actions)
            or horizon * states**2 * actions > MAX_TRANSITIONS
        ):
            return (
                f"the kernel needs S <= {lanes.MAX_STATES}, S²·A <= {lanes.MAX_TRANSITIONS} "
                f"and H·S²·A <= {MAX_TRANSITIONS}, but (H, S, A) is {mdp.shape}"
            )
        return None if self.is_interpreted else find_device_reason()

    def choose_layout(
        self, size: Size, run_count: int, traits: Traits, workers_per_device: int = 1
    ) -> BatchLayout:
        width = compute_gpu_batch_size(size, run_count, traits, workers_per_device)
        return BatchLayout(width + -width % WARPGROUP, in_lanes=True)

    def advance_runs(
        self,
        environment: EnvironmentTables,
        run: Run,
        completed_episode_count: Array,
        checkpoint_episodes: Array,
        layout: BatchLayout,
        start: str,
    ) -> tuple[RunState, CheckpointMetrics]:
        from qjax.backends.gpu import kernel  # Pallas is slow to import, and needs the cuda extra

        advance = partial(
            kernel.advance_runs, environment, start=start, interpret=self.is_interpreted
        )
        return scan_checkpoints(advance, run, completed_episode_count, checkpoint_episodes)


KERNEL = KernelBackend("kernel", is_interpreted=False)
INTERPRETER = KernelBackend("interpret", is_interpreted=True)
