"""The cooperative kernel as a `Backend`."""

from dataclasses import dataclass

from jax import Array

from qjax.backends.batch_layout import BatchLayout, compute_gpu_batch_size, estimate_run_bytes
from qjax.backends.executor import Traits
from qjax.backends.gpu.launch import find_device_reason
from qjax.backends.state import CheckpointMetrics, Run, RunState
from qjax.backends.xla.arrays import lanes
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.model.mdp import MDP, Size

MAX_RUN_BYTES = 2**33  # an int32 addresses its words


@dataclass(frozen=True)
class CooperativeBackend:
    name: str
    is_emulated: bool
    uses_host = False

    def find_unsupported_reason(self, mdp: MDP, traits: Traits) -> str | None:
        if not traits.is_elementwise:
            return (
                "the cooperative kernel does not serve subclasses of Agent, or formulas that need "
                "a remainder of floats, or more than elementwise functions, means, sums and extrema"
            )
        if estimate_run_bytes(mdp.size, traits) > MAX_RUN_BYTES:
            return (
                f"one run may need more than the cooperative kernel's {MAX_RUN_BYTES // 2**30} GiB"
            )
        return None if self.is_emulated else find_device_reason()

    def choose_layout(
        self, size: Size, run_count: int, traits: Traits, workers_per_device: int = 1
    ) -> BatchLayout:
        is_small = lanes.fits_in_lanes(size.states, size.actions)
        return BatchLayout(
            compute_gpu_batch_size(size, run_count, traits, workers_per_device),
            in_lanes=is_small,
            samples_trajectories=traits.uses_epochs and not is_small,  # as a CPU does
        )

    def advance_runs(
        self,
        environment: EnvironmentTables,
        run: Run,
        completed_episode_count: Array,
        checkpoint_episodes: Array,
        layout: BatchLayout,
        start: str,
    ) -> tuple[RunState, CheckpointMetrics]:
        from qjax.backends.gpu.cooperative import kernel

        if self.is_emulated:
            from qjax.backends.gpu.simt.emulation import execute_in_emulator as execute
        else:  # Pallas is slow to import, and needs the cuda extra
            from qjax.backends.gpu.simt.mosaic import execute_on_gpu as execute
        return kernel.advance_runs(
            environment, run, completed_episode_count, checkpoint_episodes, layout, start, execute
        )


COOPERATIVE = CooperativeBackend("cooperative", is_emulated=False)
EMULATOR = CooperativeBackend("emulate", is_emulated=True)
