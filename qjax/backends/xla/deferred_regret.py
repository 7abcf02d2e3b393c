"""An episode loop that evaluates many policies together, for one run of a dense model on a CPU.

No agent reads its regret, so evaluation can be deferred. Consecutive policies differ in few states.
Evaluated stage by stage, they load the true model's rows into the cache once, and share the
results of their first stages while those are equal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.state import Run, RunState
from qjax.backends.xla.arrays import reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import EpisodeOutcome, accumulate_regret, sample_episode
from qjax.utils.compensated import CompensatedSum

CHUNK_EPISODES = 32


class _PendingEpisodes(NamedTuple):
    """Episodes whose regret has not been added yet. The first axis is their index in the chunk."""

    policies: Array  # [index, H, S]
    first_states: Array | None  # if regret is measured from them
    is_valid: Array

    def write(self, index: Array, outcome: EpisodeOutcome) -> "_PendingEpisodes":
        first_states, is_valid = self.first_states, self.is_valid
        if first_states is not None:
            first_states = views.write_row(first_states, index, outcome.first_state)
        if outcome.is_valid is not None:
            is_valid = views.write_row(is_valid, index, outcome.is_valid)
        policies = views.write_row(self.policies, index, outcome.policy)
        return _PendingEpisodes(policies=policies, first_states=first_states, is_valid=is_valid)


def simulate_episodes(
    environment: EnvironmentTables, run: Run, first_episode: Array, end_episode: Array, start: str
) -> RunState:
    """Simulate the episodes from `first_episode` up to `end_episode`."""

    def advance_chunk(
        carry: tuple[RunState, _PendingEpisodes, Array],
    ) -> tuple[RunState, _PendingEpisodes, Array]:
        run_state, pending, first = carry
        count = jnp.minimum(end_episode - first, CHUNK_EPISODES)

        def advance_episode(
            index: Array, carry: tuple[RunState, _PendingEpisodes]
        ) -> tuple[RunState, _PendingEpisodes]:
            run_state, pending = carry
            outcome = sample_episode(environment, run.with_state(run_state), first + index, None)
            return outcome.run_state, pending.write(index, outcome)

        run_state, pending = lax.fori_loop(
            jnp.int32(0), count, advance_episode, (run_state, pending)
        )
        regret = CompensatedSum(run_state.regret, run_state.compensation)
        regret = _add_regrets(environment, regret, pending, jnp.uint32(count))
        run_state = run_state._replace(regret=regret.total, compensation=regret.compensation)
        return run_state, pending, first + count

    horizon, states, _ = environment.shape
    pending = _PendingEpisodes(
        policies=views.allocate_zeros((CHUNK_EPISODES, horizon, states), jnp.int32),
        first_states=jnp.zeros(CHUNK_EPISODES, jnp.int32) if start == "realised" else None,
        is_valid=jnp.ones(CHUNK_EPISODES, bool),
    )
    initial = run.run_state, pending, first_episode
    run_state, _, _ = lax.while_loop(lambda carry: carry[2] < end_episode, advance_chunk, initial)
    return run_state


def _add_regrets(
    environment: EnvironmentTables, regret: CompensatedSum, pending: _PendingEpisodes, count: Array
) -> CompensatedSum:
    """Add the regrets of the first `count` pending episodes, in order."""
    evaluator, policies = environment.regret_evaluator, pending.policies
    first_states = pending.first_states

    def read_row[T](tables: T, index: Array) -> T:
        return jax.tree.map(lambda table: views.read_entry(table, index), tables)

    def begin_evaluation(policy: Array, first_state: Array | None) -> object:
        return evaluator.begin(policy, environment.get_start_distribution(first_state, ()))

    def advance_stage[T](carry: tuple[T, Array], stage: Array) -> tuple[T, Array]:
        def advance_policy(index: Array, carry: tuple[T, Array]) -> tuple[T, Array]:
            evaluations, change_counts = carry
            actions, previous = (views.read_entry(policies, k, stage) for k in (index, index - 1))
            is_changed = reductions.have_difference(actions, previous)
            change_count = views.read_entry(change_counts, index) + is_changed

            def evaluate_stage() -> T:
                before = materialize(read_row(evaluations, index))
                return evaluator.advance(before, views.make_view(policies, index), stage)

            after = lax.cond(
                change_count > 0, evaluate_stage, lambda: read_row(evaluations, index - 1)
            )
            return jax.tree.map(
                lambda table, row: views.write_row(table, index, row), carry, (after, change_count)
            )

        return lax.fori_loop(np.uint32(0), count, advance_policy, carry)

    def add_regret(index: Array, regret: CompensatedSum) -> CompensatedSum:
        policy = views.make_view(policies, index)
        # The dense evaluator takes the start distribution from `begin`, and ignores this one.
        increment = evaluator.finish(read_row(evaluations, index), policy, environment.initial)
        return accumulate_regret(regret, increment, read_row(pending.is_valid, index))

    # Each episode counts its differences from the previous one: its start, and each stage so far.
    is_changed = jnp.arange(CHUNK_EPISODES) == 0
    if first_states is not None:
        is_changed |= first_states != jnp.roll(first_states, 1)
    carry = jax.vmap(begin_evaluation)(policies, first_states), is_changed.astype(jnp.int32)
    evaluations, _ = reductions.loop_over_stages(advance_stage, carry, policies.shape[1] - 1)
    return lax.fori_loop(np.uint32(0), count, add_regret, regret)
