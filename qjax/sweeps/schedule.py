"""Keeps every worker busy with short tasks."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from qjax.backends.base import Backend
from qjax.backends.batch_layout import estimate_run_bytes
from qjax.sweeps.job import Job
from qjax.sweeps.run_batches import RunBatch, TaskResult, run_task
from qjax.sweeps.workers import Workers

# A group's first task reads about this many bytes of tables. Later ones use its measured speed.
FIRST_TASK_BYTES = 2**28
# With `replan`, a batch's speed grows with its episode count, so tasks grow by a bounded factor.
FIRST_REPLAN_TASK_EPISODES = 1000
MAX_REPLAN_TASK_GROWTH = 16


def run_tasks(
    job: Job, batches: Iterable[RunBatch], workers: Workers, backend: Backend
) -> Iterator[TaskResult]:
    """Run `batches`, which all use `backend`, to the last episode. Yield each task's result."""
    waiting = deque(batches)
    running: set[Future[TaskResult]] = set()
    episodes_per_second: dict[int, float] = {}  # by group index, summed over the lanes

    def submit_task(batch: RunBatch) -> Future[TaskResult]:
        group = job.groups[batch.group]
        if batch.group in episodes_per_second:
            episodes = (
                episodes_per_second[batch.group] * workers.task_seconds / batch.simulated_lane_count
            )
        else:
            batch_bytes = batch.width * estimate_run_bytes(group.size, group.traits)
            episodes = FIRST_TASK_BYTES / batch_bytes
        if group.traits.uses_epochs:
            max_episodes = MAX_REPLAN_TASK_GROWTH * batch.completed_episode_count
            episodes = min(episodes, max(FIRST_REPLAN_TASK_EPISODES, max_episodes))
        return workers.submit(run_task, batch, max(1, int(episodes)))

    while waiting or running:
        max_running = workers.get_capacity().get_batch_count(backend)
        while waiting and len(running) < max_running:
            running.add(submit_task(waiting.popleft()))
        finished, running = wait(running, workers.task_seconds, FIRST_COMPLETED)
        for future in finished:
            task_result = future.result()
            batch = task_result.batch
            episodes_per_second[batch.group] = (
                batch.simulated_lane_count * task_result.episodes / task_result.seconds
            )
            if batch.completed_episode_count < job.spec.episodes:
                # Batches finish in order. The last few run round-robin, so that no worker idles.
                waiting.insert(len(waiting) if len(waiting) < max_running else 0, batch)
            yield task_result
