"""`AgentExecutor`: an `AgentProgram` with its tables laid out for a device."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import Array

from qjax.agents.program import UserProgram
from qjax.agents.task import Task, Trajectory
from qjax.model.slots import Successors
from qjax.sampling.streams import Noise
from qjax.utils.pytree import Node


class Traits(NamedTuple):
    is_fusible: bool = True  # it needs no sort, scatter or call, so a CPU compiles its loop whole
    fits_kernel: bool = True  # it needs only arithmetic that a GPU thread can do in registers
    is_elementwise: bool = True  # a thread can evaluate its formulas one number at a time
    is_dense: bool = False  # it has a table [H, S, A, S], however sparse the model is
    stationary: bool = False  # its stages share counts, so it is given the state after the last
    uses_epochs: bool = False  # it keeps a plan for many episodes
    tests_envelope: bool = False
    has_guard: bool = False
    plans: bool = False  # it backs up a model before each episode or epoch
    is_q_learning: bool = False


class Plan[State](NamedTuple):
    policy: Array  # [H, S]
    agent_state: State
    is_valid: Array | None = None  # false if a user's code gave an impossible action, or NaN


class SampledTransitions(NamedTuple):
    """Some of a stage's transitions: all `[next state, S]`, or one for each of a few `states`."""

    counts: Array
    reward_sums: Array | None  # if rewards are random. Each is then 0 or 1
    states: Array | None = None
    successors: Array | None = None


class EpochTotals(NamedTuple):
    """An epoch's totals by stage and state."""

    state_visits: Array  # [H+1, S]
    reward_sums: Array | None  # [H, S], if rewards are random


class SampleCounts(Protocol):
    def __call__[T](
        self, stage_count: int, accumulate: Callable[[T, Array, SampledTransitions], T], initial: T
    ) -> tuple[EpochTotals, T]:
        """Sample an epoch's first stages, and fold `accumulate(carry, stage, transitions)`."""


class AgentExecutor[State](Node):
    """Its fields are constant during a run. After `start`, arrays may end in an axis of lanes."""

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def user_program(self) -> UserProgram | None:
        """The user's subclass of `Agent` that it calls, if any."""
        return None

    def start(self, task: Task, successors: Successors) -> tuple["AgentExecutor[State]", State]:
        """Set up one run.

        Args:
            task: what the agent is told.
            successors: the model's. It lays out the counts, and must not affect the results.

        Returns:
            The executor with the tables that episodes read, and the initial state.
        """
        raise NotImplementedError

    def plan(self, state: State, noise: Noise) -> Plan[State]:
        raise NotImplementedError

    def update(self, state: State, trajectory: Trajectory) -> State:
        raise NotImplementedError

    def compute_epoch_length(
        self, state: State, policy: Array, start_counts: Array, episode_count: Array
    ) -> Array:
        """Compute how many episodes to keep `policy` for.

        Args:
            state: the one that planned `policy`.
            policy: `[H, S]`.
            start_counts: how many of the episodes so far began in each state, `[S]`.
            episode_count: their total.
        """
        raise NotImplementedError

    def update_from_counts(
        self, state: State, policy: Array, sample_counts: SampleCounts
    ) -> tuple[State, EpochTotals]:
        """Learn from a whole epoch of `policy[H, S]`."""
        raise NotImplementedError

    def apply_trust(self, state: State, trusts: Array) -> tuple[State, Array]:
        """Reject any envelope where `trusts` is 0. Also return 1 unless it is now rejected."""
        return state, trusts

    def get_visits(self, state: State) -> Array | None:
        """Return visits `[stage, S, A]`, for as many of the first stages as it counts."""
        return None

    def get_quantity(self, name: str, state: State, noise: Noise) -> Array | None:
        """Return its "v", "q", "counts", "state", "trusts" or "balance", if it has that.

        Values are for rewards in [0, 1].
        """
        return None

    def randomize_counts(self, state: State, key: Array) -> State:
        """Give one run arbitrary counts and consistent caches, to compare back ends from there."""
        return state
