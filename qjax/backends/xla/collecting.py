"""`collect`: offline data from a known MDP, drawn as counts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qjax.backends.xla.arrays import fusion, reductions
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.arrays.lane_mapping import map_over_lanes
from qjax.backends.xla.samplers.binomial import sample_binomial
from qjax.backends.xla.samplers.multinomial import (
    compute_chained_odds,
    sample_grouped_multinomials,
    sample_hypergeometric,
    sample_multinomial,
    sample_partitioned_multinomials,
)
from qjax.model import slots
from qjax.model.mdp import MDP, check_mdp, check_policy
from qjax.model.ragged import Ragged
from qjax.model.stages import get_stage
from qjax.offline.dataset import Dataset, RewardMoments
from qjax.sampling.binomial import compute_odds
from qjax.sampling.streams import derive_stream_keys
from qjax.utils import checks
from qjax.utils.precision import cast_to_float64, run_in_float64

BYTES_PER_TRANSITION = 32


class LogCounts(NamedTuple):
    """The fields of a `Dataset` that are sampled."""

    full_counts: Array
    split: Array
    moments: RewardMoments | None


class _Stage(NamedTuple):
    group_size: Array
    streams: Array
    weights: Array  # of each slot, among those of its state


def collect(key: Array, mdp: MDP, K: ArrayLike, behavior: ArrayLike | None = None) -> Dataset:
    """Draw the counts of K independent episodes, without simulating them one by one.

    Args:
        key: a PRNG key.
        mdp: the environment.
        K: the number of episodes, from 0 to 2**31 - 1. It may be traced.
        behavior: the logging policy, as probabilities `[H, S, A]` or actions `[H, S]`;
            uniform by default.

    Returns:
        A `Dataset` with the counts of the K episodes.
    """
    episodes = checks.validate_scalar("K", K)
    valid = check_mdp(mdp) & checks.validate_count("K", episodes)
    mdp.size.require_memory(BYTES_PER_TRANSITION)
    policy = None
    if behavior is not None:
        policy, is_policy = check_policy("behavior", behavior, mdp)
        valid &= is_policy
    counts = draw_counts(
        checks.validate_prng_key(key), mdp, episodes.astype("int32"), policy, valid
    )
    return build_dataset(mdp, counts)


def draw_counts(
    key: Array,
    mdp: MDP,
    K: Array,
    policy: Array | None,
    valid: checks.Flag = True,
    has_full_counts: ArrayLike = True,
) -> LogCounts:
    """Draw one log. For a dense model, all arrays may end in a lane axis, to draw one per lane.

    Without `has_full_counts`, an episode ends at the stage of its group. That saves a quarter of
    the draws, and leaves only `split` correct.
    """
    sampled_mdp = (
        mdp
        if mdp.random_rewards
        else mdp.replace_fields(stage_rewards=None, reward_compensation=None, reward_range=None)
    )
    model, policy = checks.forbid_derivative(
        "sampled counts have no derivative", (sampled_mdp.replace_fields(value_range=None), policy)
    )
    return _sample_counts(key, model, K, policy, valid, has_full_counts)


def build_dataset(mdp: MDP, counts: LogCounts) -> Dataset:
    """Build the data set of a log that was drawn from `mdp`."""
    rewards, compensation = (
        (None, None) if mdp.random_rewards else (mdp.rewards, mdp.reward_compensation)
    )
    return Dataset(
        full_counts=counts.full_counts,
        split=counts.split,
        rewards=rewards,
        reward_range=mdp.reward_range,
        moments=counts.moments,
        labels=None,
        successors=mdp.successors,
        reward_compensation=compensation,
        mask=mdp.mask,
        value_range=mdp.value_range,
    )


@jax.jit
def _sample_counts(
    key: Array, mdp: MDP, K: Array, policy: Array | None, valid: checks.Flag, has_full_counts: Array
) -> LogCounts:
    """Sample the full and the split counts of the same episodes, in time linear in H.

    Stage h picks its group from the episodes that are not assigned to one yet.
    """

    def apply_per_log[T](function: Callable[..., T], *arguments: object) -> T:
        return map_over_lanes(function, *arguments) if K.ndim else function(*arguments)

    def get_first_lane(leaf: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[: leaf.ndim - K.ndim], leaf.dtype)

    horizon, states, actions = jax.tree.map(get_first_lane, mdp).shape
    K = jnp.where(valid, K, 0)
    # For each stage and state: a stream for each pool, one to pick the group, and one per action.
    stream_shape = (horizon + 1, 4 + actions * mdp.random_rewards, states)
    streams = apply_per_log(lambda key: derive_stream_keys(key, stream_shape, materialize), key)
    model = mdp.probabilities, mdp.successors, mdp.mask if policy is None else policy

    def sample_stage(
        pools: tuple[Array, Array], h: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        flows, successors, weights = get_stage(model, h)
        if weights is not None:
            flows *= apply_per_log(slots.broadcast_to_slots, weights, successors)
        stage = _Stage(K // horizon, streams[:, h, :4], flows)
        if is_dense:
            stage = jax.tree.map(partial(jnp.where, h < 0), start_stage, stage)
        group, unassigned, assigned = fusion.compile_as_one_kernel(_sample_stage_counts)(
            *pools, *stage, successors
        )
        pools = (
            apply_per_log(slots.sum_by_next_state, unassigned, successors),
            apply_per_log(slots.sum_by_next_state, assigned + group, successors)
            * has_full_counts[None],
        )
        return pools, (group + unassigned + assigned, group)

    # In a dense model, the first states are drawn by a stage -1, which starts all episodes in state
    # 0. A sampler of their own would take as long to compile as all the stages.
    is_dense = mdp.successors is None
    if is_dense:
        is_first_action = (jnp.arange(actions) == 0).reshape(1, actions, *(1,) * mdp.initial.ndim)
        start_stage = _Stage(
            jnp.int32(0), streams[:, -1, :1], mdp.initial[None, None] * is_first_action
        )
        first = jnp.zeros(mdp.initial.shape, jnp.int32).at[0].set(K)
    else:
        sample_start = fusion.compile_as_one_kernel(_sample_start_counts)
        first = sample_start(streams[:, -1, 0, 0], K, mdp.initial)
    _, tables = lax.scan(
        sample_stage, (first, jnp.zeros_like(first)), jnp.arange(-is_dense, horizon)
    )
    full_counts, split = (table[-horizon:] for table in tables)
    moments = None
    if mdp.random_rewards:
        means = apply_per_log(lambda mdp: mdp.unit_rewards, mdp)
        reward_inputs = jnp.moveaxis(streams[:, :-1, 4:], 0, 3).swapaxes(1, 2), means, full_counts
        reward_sums = reductions.map_first_axis(
            lambda h: fusion.compile_as_one_kernel(_sample_reward_counts)(
                *get_stage((*reward_inputs, mdp.successors), h)
            ),
            jnp.arange(horizon),
        )
        totals = reward_sums, apply_per_log(slots.sum_rows, reward_sums, mdp.successors)
        moments = run_in_float64(
            lambda *totals: RewardMoments.from_totals(*map(cast_to_float64, totals))
        )(*totals)
    return LogCounts(jnp.where(valid, full_counts, -1), jnp.where(valid, split, -1), moments)


def _sample_start_counts(stream: Array, K: Array, initial: Array) -> Array:
    return sample_multinomial(stream, K, compute_chained_odds(initial), jnp.arange(len(initial)))


def _sample_stage_counts(
    unassigned: Array,
    assigned: Array,
    group_size: Array,
    streams: Array,
    weights: Array,
    successors: slots.Successors,
) -> Array:
    """Sample one stage's transitions `[3, ...]`: of its group, the unassigned and the assigned."""
    states, *lane_shape = unassigned.shape
    _, actions = successors.shape if isinstance(successors, Ragged) else weights.shape[:2]
    pairs, next_states = _list_slots(weights, successors)
    labels = pairs % actions * states + next_states
    if isinstance(successors, Ragged):
        streams = jnp.moveaxis(streams, 0, -1)
        group = sample_hypergeometric(streams[3], unassigned, group_size)
        pools = streams[:3], jnp.stack([group, unassigned - group, assigned])
        groups = jnp.minimum(pairs // actions, states - 1)
        odds = compute_chained_odds(weights, groups)
        sample_pool = partial(sample_grouped_multinomials, odds=odds, labels=labels, groups=groups)
        return reductions.map_first_axis(sample_pool, *pools)
    weights_by_state = weights.reshape(states, -1, *lane_shape).swapaxes(0, 1)
    labels = labels.reshape(states, -1, *(1 for _ in lane_shape)).swapaxes(0, 1)
    odds = compute_chained_odds(weights_by_state)
    counts = sample_partitioned_multinomials(
        streams, unassigned, group_size, assigned, odds, labels
    )
    return counts.reshape(3, *weights.shape)


def _sample_reward_counts(
    streams: Array, means: Array, counts: Array, successors: slots.Successors
) -> Array:
    """Sample how many steps earn the top of the reward range. The rest earn the bottom."""
    pairs, labels = _list_slots(counts, successors)
    lane_shape = means.shape[2:]
    *stream_words, probabilities = (
        x.reshape(-1, *lane_shape)[pairs] for x in (*jnp.moveaxis(streams, 2, 0), means)
    )
    return sample_binomial(
        stream_words,
        counts.reshape(-1, *lane_shape),
        compute_odds(probabilities, 1 - probabilities),
        labels.reshape(-1, *(1 for _ in lane_shape)),
    ).reshape(counts.shape)


def _list_slots(table: Array, successors: slots.Successors) -> tuple[Array, Array]:
    """List the pair and the next state of each of a stage's slots."""
    if successors is None:
        successors = lax.broadcasted_iota(jnp.int32, table.shape[:3], 2)
    rows = Ragged.from_padded(successors)
    return rows.pairs, rows.states
