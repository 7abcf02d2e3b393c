"""Samples many episodes of one policy as transition counts, with one thread for each state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.gpu.cooperative.agent import Policy, Transitions
from qjax.backends.gpu.cooperative.environment import ThreadEnvironment
from qjax.backends.gpu.cooperative.stages import Send, propagate_forward
from qjax.backends.gpu.cooperative.variates import sample_binomial
from qjax.backends.gpu.simt.language import Index, Table, run_if, update_if
from qjax.backends.xla.samplers.epoch_counts import SparseCountSampler
from qjax.sampling.counter_rng import draw_integer, hash_counter
from qjax.sampling.streams import get_epoch_stream


class _Categories(NamedTuple):
    """Entries `first` to `end` of a multinomial."""

    first: Index
    end: Index
    read_odds: Callable[[Array], Array]  # from `compute_chained_odds`
    read_label: Callable[[Array], Array] = lambda entry: entry


def _fold_multinomial[T](
    stream: list[Array],
    trials: Array,
    categories: _Categories,
    step: Callable[[T, Array, Array], T],
    initial: T,
) -> T:
    """Fold `step(carry, label, count)` over the categories that get some of the trials."""

    def sample_category(carry: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        entry, remaining, result = carry
        label = categories.read_label(entry)
        count = sample_binomial(stream, remaining, categories.read_odds(entry), label)
        result = update_if(count > 0, lambda x: step(x, label, count), result)
        return entry + 1, remaining - count, result

    *_, result = lax.while_loop(
        lambda carry: (carry[0] < categories.end) & (carry[1] > 0),
        sample_category,
        (jnp.int32(categories.first), trials, initial),
    )
    return result


class ThreadEpochSampler(NamedTuple):
    environment: ThreadEnvironment
    policy: Policy
    first_episode: Array
    length: Array
    is_active: Array
    start_counts: Table  # [S]
    visits: Table | None  # `RunState.visits`

    @property
    def _odds(self) -> Any:
        return self.environment.model.tables.count_sampler

    def _get_stream(self, index: Index, state_number: Index) -> list[Array]:
        stream, hashed_episode = (
            self.environment.get_stream(index),
            hash_counter(self.first_episode),
        )
        return get_epoch_stream(stream, jnp.int32(state_number), hashed_episode)

    def sample_start_counts(self) -> None:
        """Fill `start_counts`, which must be 0, from one thread."""
        categories = _Categories(
            0, self.environment.state_count, self._odds.initial_odds.__getitem__
        )
        _fold_multinomial(
            self._get_stream(0, 0),
            self.length,
            categories,
            lambda _, state, count: self.start_counts.__setitem__(state, count),
            None,
        )

    def count_trajectory_starts(self) -> None:
        """Fill `start_counts` as the epoch's trajectories will begin, from all threads."""

        def count_start(offset: Array) -> None:
            draw = draw_integer(self.environment.get_stream(0), self.first_episode + offset)
            self.start_counts.add_atomically(
                (self.environment.model.sample_initial_state(draw),), 1
            )

        self.environment.group.loop_owned(self.length, count_start)

    def get_start_count(self, state: Array) -> Array:
        return jnp.where(self.is_active, self.start_counts[state], 0)

    def sample_counts(
        self,
        stage_count: int,
        add_transitions: Callable[[Transitions, Array], None],
        add_visits: Callable[[Transitions], None],
    ) -> Array:
        environment, model = self.environment, self.environment.model

        def visit_state(
            returns: Array, stage: Index, state: Array, count: Array, send: Send
        ) -> Array:
            def sample_row(_: Array) -> Array:
                reward_sum = self._sample_row(played, add_transitions, send)
                add_visits(played._replace(reward_sum=reward_sum))
                return own_returns if reward_sum is None else jnp.float32(reward_sum)

            played = Transitions(stage, state, self.policy(stage, state), count, None)
            record_visits(self.visits, environment.horizon, played)
            reward = model.tables.rewards[stage, model.get_row(state, played.action)]
            own_returns = reward * jnp.float32(count)
            return returns + update_if(
                stage_count > 0 and stage < stage_count, sample_row, own_returns
            )

        return propagate_forward(
            environment.group,
            environment.state_count,
            environment.horizon,
            self.get_start_count,
            visit_state,
            jnp.float32(0),
        )

    def _sample_row(
        self, played: Transitions, add_transitions: Callable[[Transitions, Array], None], send: Send
    ) -> Array | None:
        """Sample where one pair's episodes go, and return any random rewards' sum."""
        (stage, state, action, trials, _), reward_odds = played, self._odds.reward_odds

        def add_next_state(total: Array | None, next_state: Array, count: Array) -> Array | None:
            reward_sum = None
            if total is not None:
                stream = self._get_stream(self.environment.horizon + stage, state + 1)
                odds = reward_odds[stage, action, state]
                reward_sum = sample_binomial(stream, count, odds, next_state)
                total += reward_sum
            add_transitions(played._replace(episode_count=count, reward_sum=reward_sum), next_state)
            send(count, next_state)
            return total

        return _fold_multinomial(
            self._get_stream(stage, state + 1),
            trials,
            self._get_next_states(played),
            add_next_state,
            None if reward_odds is None else jnp.int32(0),
        )

    def _get_next_states(self, played: Transitions) -> _Categories:
        odds, (stage, state, action, *_) = self._odds, played
        if not isinstance(odds, SparseCountSampler):
            state_count = self.environment.state_count
            return _Categories(0, state_count, lambda k: odds.odds[stage, action, k, state])
        row = self.environment.model.get_row(state, action)
        return _Categories(
            first=odds.row_starts[stage, row],
            end=odds.row_starts[stage, row + 1],
            read_odds=lambda entry: odds.odds[stage, entry],
            read_label=lambda entry: odds.successors[stage, entry],
        )


def record_visits(visits: Table | None, horizon: int, played: Transitions) -> None:
    """Add to `RunState.visits`, which has only the last stages."""
    if visits is not None and len(visits):
        row = played.stage - (horizon - len(visits))
        cell = row, played.state, played.action
        run_if(row >= 0, lambda: visits.__setitem__(cell, visits[cell] + played.episode_count))
