"""`ThreadAgent`: what one thread of a run does for an `AgentExecutor`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import Array

from qjax.backends.gpu.simt.language import Index, Table, ThreadGroup

Policy = Callable[[Index, Array], Array]  # from a stage and a state to an action


class ThreadNoise(NamedTuple):
    stream: list[Array]
    episode: Array


class Steps(NamedTuple):
    """One trajectory, which all threads of the run may read."""

    states: Table  # [H+1]; the last is 0 unless stages share counts
    actions: Table  # [H]
    get_reward: Callable[[Index], Array]
    is_active: Array | bool  # false in a run that only keeps up with its warp's barriers


class Transitions(NamedTuple):
    """The episodes of an epoch that play one pair, and perhaps reach one next state."""

    stage: Index
    state: Array
    action: Array
    episode_count: Array
    reward_sum: Array | None  # if rewards are random. Each is then 0 or 1


class EpochSampler(Protocol):
    """Samples the counts of one epoch. An inactive run has no episodes."""

    @property
    def is_active(self) -> Array: ...

    @property
    def length(self) -> Array: ...

    def get_start_count(self, state: Array) -> Array:
        """Return how many episodes begin in a state that this thread owns."""

    def sample_counts(
        self,
        stage_count: int,
        add_transitions: Callable[[Transitions, Array], None],
        add_visits: Callable[[Transitions], None],
    ) -> Array:
        """Sample the first stages, and return this thread's part of all the episodes' returns.

        The thread that owns a visited state calls `add_transitions` with each next state that is
        reached from it, and then `add_visits` with their totals.
        """


class ThreadAgent[State]:
    """Its state is the executor's, with each scalar in registers and each array as a `Table`.

    A thread *owns* the states of `ThreadGroup.loop_owned`. Scalars are equal in all threads.
    """

    def __init__(self, group: ThreadGroup, shape: tuple[int, int, int]) -> None:
        self.group, self.shape = group, shape

    def plan(self, state: State, noise: ThreadNoise) -> State:
        """Choose a policy. Until the next barrier, a thread has it only for its own states."""
        return state

    def get_policy(self, state: State) -> Policy:
        raise NotImplementedError

    def is_plan_valid(self) -> Array | None:
        """Return False if any plan before the last barrier gave NaN, or None if none can."""
        return None

    def update(self, state: State, steps: Steps) -> State:
        """Learn from one episode. A barrier follows all that this writes."""
        return state

    def compute_epoch_length(
        self, state: State, policy: Policy, start_counts: Table, episode_count: Array
    ) -> Array:
        raise NotImplementedError

    def update_from_counts(self, state: State, sampler: EpochSampler) -> tuple[State, Array]:
        """Learn from one epoch. Also return the result of `sampler.sample_counts`."""
        raise NotImplementedError


def compute_pair(state: Array, action: Index, state_count: int) -> Array:
    return state + action * state_count
