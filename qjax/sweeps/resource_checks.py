"""Refuses a sweep that would overflow a count or exhaust the memory, before it starts."""

from qjax.backends import batch_layout
from qjax.backends.xla import collecting
from qjax.sweeps.job import Job
from qjax.sweeps.sweep_spec import UNREAD, SweepSpec
from qjax.utils import checks, memory

REGRET_BYTES = 4
METRIC_COPIES = 3  # the saved runs, the tables and the result
BOOKKEEPING_BYTES_PER_RUN = 500


def require_counts_fit(spec: SweepSpec) -> None:
    """Raise ValueError if an agent that starts from the offline counts could overflow them."""
    if any("data" in agent_spec.parameters for agent_spec in spec.axes["agent"].values()):
        total = max(spec.axes["K"].values()) + spec.episodes
        if total > checks.MAX_COUNT:
            raise ValueError(
                f"K + episodes is {total}; expected at most {checks.MAX_COUNT} for an agent that "
                "starts from the offline counts"
            )


def require_result_memory(spec: SweepSpec, metric_bytes: int = REGRET_BYTES) -> None:
    """Raise MemoryError unless `metric_bytes` fit for each run at each checkpoint."""
    checkpoint_count = len(spec.checkpoint_episodes)
    run_bytes = METRIC_COPIES * metric_bytes * checkpoint_count + BOOKKEEPING_BYTES_PER_RUN
    memory.require_available(
        f"a sweep of {spec.cell_count:,} runs with {checkpoint_count:,} checkpoints",
        spec.cell_count * run_bytes,
        "use fewer of them, or record less" if spec.record else "use fewer of them",
    )


def require_worker_memory(job: Job, thread_count: int) -> None:
    """Raise MemoryError unless `thread_count` threads can set up runs concurrently."""
    spec = job.spec
    for group in job.groups:
        busy_thread_count = min(thread_count, len(group.case_indices) * spec.seed_count)
        run_count = busy_thread_count * group.setup_batch_size
        run_bytes = batch_layout.estimate_run_bytes(group.size, group.traits)
        if spec.fits_envelopes and (spec.cases[group.case_indices]["K"] != UNREAD).any():
            run_bytes = max(run_bytes, collecting.BYTES_PER_TRANSITION * group.size.transitions())
        memory.require_available(
            f"a sweep at (H, S, A) = {group.mdp.shape}", run_count * run_bytes, "use fewer workers"
        )
