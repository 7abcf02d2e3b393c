"""The environment's side of an episode: it samples a trajectory, and computes the exact regret."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.agents.task import Trajectory
from qjax.backends.xla.arrays import fusion, lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.regret_evaluation import RegretEvaluator, build_regret_evaluator
from qjax.backends.xla.samplers.epoch_counts import CountSampler, build_count_sampler
from qjax.backends.xla.samplers.transitions import (
    TransitionSampler,
    build_transition_sampler,
    compute_thresholds,
)
from qjax.model.mdp import MDP
from qjax.model.stages import broadcast_stages
from qjax.sampling import counter_rng

STARTS = ("average", "realised")


class EnvironmentTables(NamedTuple):
    """The true model, which no agent sees, with row = state · A + action."""

    initial: Array  # [S]
    initial_thresholds: Array  # [1, S]
    transition_sampler: TransitionSampler
    rewards: Array  # [H, row]: their means, if they are random
    regret_evaluator: RegretEvaluator
    count_sampler: CountSampler | None  # for agents that use epochs

    @classmethod
    def from_mdp(cls, mdp: MDP, uses_epochs: bool = False) -> "EnvironmentTables":
        horizon, states, actions = mdp.shape
        is_shared = len(mdp.probabilities) == 1 and not lanes.fits_in_lanes(states, actions)
        stages = 1 if is_shared else max(horizon - 1, 1)
        probabilities, successors = jax.tree.map(
            lambda x: broadcast_stages(x[:stages], stages), (mdp.probabilities, mdp.successors)
        )
        return cls(
            initial=mdp.initial,
            initial_thresholds=compute_thresholds(mdp.initial[None]),
            transition_sampler=build_transition_sampler(probabilities, successors),
            rewards=mdp.unit_rewards.reshape(horizon, states * actions),
            regret_evaluator=build_regret_evaluator(mdp, probabilities, successors),
            count_sampler=build_count_sampler(mdp) if uses_epochs else None,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """(H, S, A)."""
        horizon, rows = self.rewards.shape[:2]
        return horizon, len(self.initial), rows // len(self.initial)

    def get_count_sampler(self) -> CountSampler:
        assert self.count_sampler is not None
        return self.count_sampler

    def simulate_episode(
        self, policy: Array, draws: Array, start: str | None
    ) -> tuple[Trajectory, Array | None]:
        """Sample one trajectory.

        Args:
            policy: actions `[H, S]`.
            draws: one integer for each stage's state, then one for each reward if those are random.
            start: one of `STARTS`, or None to skip the regret.

        Returns:
            The trajectory, and the regret of `policy` in the user's units.
        """
        (horizon, _, action_count), evaluator = self.shape, self.regret_evaluator
        first_state = self.sample_initial_state(draws[0])
        initial = self.get_start_distribution(
            first_state if start == "realised" else None, first_state.shape
        )
        next_states = None
        if not fusion.is_on_cpu() and first_state.ndim and horizon > 1:
            next_states = self._sample_all_next_states(policy, draws)

        # One loop, so that the regret's arithmetic overlaps the memory latency of each transition.
        def advance_stage(carry: tuple[Array, object], stage: Array) -> tuple[Array, object]:
            states, evaluation = carry
            state = views.read_entry(states, stage)
            if next_states is None:
                draw = views.read_entry(draws, stage + 1)
                next_state = self._sample_next_state(policy, stage, state, draw)
            else:
                next_state = lanes.select_entry(views.make_view(next_states, stage), state)
            states = views.write_row(states, stage + 1, next_state)
            return states, evaluator.advance(evaluation, policy, stage) if start else None

        evaluation = evaluator.begin(policy, initial) if start else None
        carry = jnp.broadcast_to(first_state, (horizon, *first_state.shape)), evaluation
        states, evaluation = reductions.loop_over_stages(advance_stage, carry, horizon - 1)
        actions = materialize(lanes.select_per_stage(policy, states))
        rewards = lanes.select_per_stage(self.rewards, materialize(states * action_count + actions))
        if len(draws) > horizon:
            rewards = counter_rng.convert_to_bernoulli(draws[horizon:], rewards)
        regret = evaluator.finish(evaluation, policy, initial) if start else None
        return Trajectory(states, actions, rewards), regret

    def get_start_distribution(self, state: Array | None, lane_shape: tuple[int, ...]) -> Array:
        """Return the distribution `[S]` that is 1 at `state`, or the model's if that is None."""
        shape = len(self.initial), *lane_shape
        if state is None:
            return views.broadcast_once(self.initial, shape)
        return (lax.broadcasted_iota(jnp.int32, shape, 0) == state[None]).astype(jnp.float32)

    def sample_initial_state(self, draw: Array) -> Array:
        return lanes.search_row(self.initial_thresholds, jnp.zeros_like(draw), draw)

    def compute_regret(self, policy: Array, initial: Array | None) -> Array:
        """Compute the regret from the distribution `initial[S]`, or else from the model's."""
        evaluator = self.regret_evaluator
        if initial is None:
            initial = views.broadcast_once(self.initial, policy.shape[1:])
        evaluation = reductions.loop_over_stages(
            lambda evaluation, stage: evaluator.advance(evaluation, policy, stage),
            evaluator.begin(policy, initial),
            len(policy) - 1,
        )
        return evaluator.finish(evaluation, policy, initial)

    def append_final_state(self, trajectory: Trajectory, policy: Array, draw: Array) -> Trajectory:
        """Sample the state after the last stage, in a stationary model."""
        states = trajectory.states
        final_state = self._sample_next_state(policy[-1:], 0, states[-1], draw)
        return trajectory._replace(states=jnp.concatenate([states, final_state[None]]))

    def _sample_next_state(
        self, policy: Array, stage: views.Index, state: Array, draw: Array
    ) -> Array:
        action = lanes.select_entry(views.make_view(policy, stage), state)
        row = materialize(state * self.shape[2] + action)
        return self.transition_sampler.sample_next_state(stage, row, draw)

    def _sample_all_next_states(self, policy: Array, draws: Array) -> Array:
        """Sample a successor for every state `[H-1, S]` of a dense model, in one GPU launch."""
        (horizon, states, actions), thresholds = self.shape, self.transition_sampler.thresholds
        rows = thresholds.reshape(horizon - 1, states, actions, *thresholds.shape[2:])
        next_states = jnp.zeros_like(policy[:-1])
        for slot in range(states - 1):
            threshold = rows[:, :, 0, slot]
            for action in range(1, actions):
                threshold = jnp.where(policy[:-1] == action, rows[:, :, action, slot], threshold)
            next_states += (threshold <= draws[1:horizon, None]).astype(jnp.int32)
        return next_states
