"""`fit_envelope`: from counts to bounds, in float64, rounded outwards."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax import rules
from qjax.model.bellman import run_backward_induction
from qjax.model.mdp import Size
from qjax.offline.dataset import Dataset, check_dataset
from qjax.offline.envelope import Envelope, Privacy
from qjax.offline.logged_pairs import LoggedPairs, MergedLayout, find_merged_layout
from qjax.offline.simulated_release import simulate_release
from qjax.offline.stages import BoundTables, ValueBounds, finalize_floor, finalize_stage
from qjax.offline.stationarity import check_dataset_is_stationary
from qjax.rules import floor, private
from qjax.utils import checks
from qjax.utils.precision import cast_to_float64, run_in_float64


def fit_envelope(
    data: Dataset,
    delta: ArrayLike = 0.05,
    rule: str | rules.Rule = "paper",
    *,
    stationary: bool = False,
    split: bool = True,
    privacy: ArrayLike | None = None,
    key: Array | None = None,
) -> Envelope:
    """Reduce offline data to bounds on the optimal values, and a floor for the safe policy.

    Args:
        data: from `collect` or `read_log`.
        delta: the probability that any bound fails. It may be traced.
        rule: `"paper"` and `"reference"` give the same bounds, and differ online. `"sharp"` gives
            far tighter ones at the same confidence. It may also be a custom `Rule`.
        stationary: whether transitions, and any random rewards, are the same at every stage, so
            that each stage can use the counts of all. Only `"sharp"` then keeps its guarantee.
            A log that was read as stationary is always fitted in this way. Data whose stages
            differ significantly is rejected.
        split: False lets every stage count all K episodes under the paper's rules, which then have
            no guarantee. `"sharp"` never splits.
        privacy: ε, to simulate a private release under `"sharp"`. It may be traced. This protects
            nobody, so data from `read_log` is rejected: release a real log with `qjax.fit`.
        key: a PRNG key for that noise.

    Returns:
        An `Envelope`: bounds on V* `[H+1, S]` and on Q* `[H, S, A]`, and the floor `[H+1, S]`.
    """
    rule = rules.resolve_rule(rule)
    stationary = checks.validate_bool("stationary", stationary)
    valid = check_dataset(data)
    valid &= checks.validate_delta("delta", checks.validate_scalar("delta", delta))
    if privacy is not None:
        if data.labels is not None:
            raise ValueError(
                "privacy only simulates noise, and would not protect data from read_log. Release "
                "the log with qjax.fit(log, privacy=...) or the command qjax fit"
            )
        valid &= check_simulated_privacy(privacy, rule, stationary=stationary or data.stationary)
    if stationary:
        valid &= check_dataset_is_stationary(data)
    return compute_envelope(
        data,
        delta,
        rule,
        stationary=stationary or data.stationary,
        split=checks.validate_bool("split", split),
        privacy=privacy,
        key=key,
        valid=valid,
    )


def check_simulated_privacy(privacy: object, rule: rules.Rule, stationary: bool) -> checks.Flag:
    """Check that a private release with ε = `privacy` can be simulated under these settings."""
    if rule is not rules.SHARP:
        raise ValueError(f"privacy needs rule 'sharp', not {rule.name!r}")
    if stationary:
        raise ValueError(
            "privacy cannot be simulated with stationary=True: it uses each episode's first "
            "visits, which counts do not show. qjax.fit computes them from a log's rows"
        )
    return checks.validate_epsilon("privacy", privacy)


def compute_envelope(
    data: Dataset,
    delta: ArrayLike,
    rule: rules.Rule,
    *,
    stationary: bool,
    split: bool,
    privacy: ArrayLike | None,
    key: Array | None,
    valid: checks.Flag = True,
) -> Envelope:
    """Fit an envelope from the checked arguments of `fit_envelope`. It is NaN unless `valid`."""
    if data.rewards is None and not rule.learns_rewards:
        raise ValueError(f"rule {rule.name!r} needs known rewards; use rule 'sharp'")
    if rule.splits and not split:
        data = replace(data, split=data.full_counts)
    if data.split is None and rule.splits and not stationary:
        raise ValueError(f"rule {rule.name!r} needs split counts: read the log with split=True")
    require_fit_memory(data, bytes_per_pair=16)

    if privacy is None:
        tables = fit_exact_tables(data, delta, rule, stationary=stationary)
        floor_table = None
    else:
        epsilon = checks.forbid_derivative("privacy has no derivative", jnp.float32(privacy))
        tables, floor_table = simulate_release(data, delta, epsilon, checks.validate_prng_key(key))
    q_upper = checks.mask_invalid(valid, tables.q_upper)
    q_lower = checks.mask_invalid(valid, tables.q_lower)
    _require_no_nan(rule, q_upper, q_lower)
    tables.require_consistent(data)
    if floor_table is None:
        merged_layout = find_merged_layout(data, stationary=stationary)
        floor_table = _fit_floor(
            data, jnp.float32(delta), merged_layout, q_lower, stationary=stationary
        )
    floor_table = checks.mask_invalid(valid, floor_table)

    lower = checks.mask_invalid(valid, tables.lower)
    upper = checks.mask_invalid(valid, tables.upper)
    bounds = {"upper": upper, "lower": lower, "q_upper": q_upper, "q_lower": q_lower}
    envelope = build_envelope(
        data,
        {**bounds, "floor": floor_table},
        delta,
        rule,
        stationary=stationary,
        split=split,
        privacy=privacy,
    )
    if envelope.includes_lower:
        return replace(envelope, floor=jnp.maximum(floor_table, lower))
    return envelope


def build_envelope(
    data: Dataset,
    tables: Mapping[str, Array],
    delta: ArrayLike,
    rule: rules.Rule,
    *,
    stationary: bool,
    split: bool,
    privacy: ArrayLike | None,
) -> Envelope:
    """Build the envelope whose `tables` were fitted with these arguments of `compute_envelope`."""
    guarantee = None
    if privacy is not None:
        guarantee = Privacy(epsilon=privacy, delta=private.DELTA, protects="simulation")
    return Envelope(
        upper=tables["upper"],
        lower=tables["lower"],
        q_upper=tables["q_upper"],
        q_lower=tables["q_lower"],
        rule=rule,
        delta=delta,
        reward_range=data.reward_range,
        labels=data.labels,
        stationary=stationary,
        value_range=data.value_range,
        privacy=guarantee,
        floor=tables.get("floor"),
        split=split or not rule.splits,
    )


def require_fit_memory(data: Dataset, bytes_per_pair: int) -> None:
    """Raise unless `bytes_per_pair` bytes are available for each of the H·S·A pairs of `data`."""
    horizon, state_count, action_count = data.shape
    size = Size(horizon, state_count, action_count, slots=0)
    size.require_memory(bytes_per_transition=0, bytes_per_pair=bytes_per_pair)


def fit_exact_tables(
    data: Dataset, delta: ArrayLike, rule: rules.Rule, *, stationary: bool
) -> BoundTables:
    """Run the backward pass of `rule` on the exact counts, without validation or a floor."""
    # A custom rule, or any rule inside a trace, is traced anew: JAX would not notice an edit to it.
    is_cached = rule.name in rules.BUILT_IN_RULES and not checks.is_traced(data)
    fit = _fit_bounds_compiled if is_cached else _fit_bounds
    merged_layout = find_merged_layout(data, stationary=stationary)
    return fit(data, jnp.float32(delta), merged_layout, rule=rule, stationary=stationary)


def _require_no_nan(rule: rules.Rule, q_upper: Array, q_lower: Array) -> None:
    if checks.is_traced(q_upper):
        return
    invalid_pairs = np.argwhere(np.isnan(np.asarray(q_upper)) | np.isnan(np.asarray(q_lower)))
    if len(invalid_pairs):
        raise ValueError(
            f"rule {rule.name!r} gives NaN, or a lower bound above the upper one, for pair "
            f"{tuple(invalid_pairs[-1].tolist())}; its offline backup must return "
            "(q_upper, q_lower)"
        )


def _fit_bounds(
    data: Dataset,
    delta: Array,
    merged_layout: MergedLayout | None,
    *,
    rule: rules.Rule,
    stationary: bool,
) -> BoundTables:
    compute_bounds = partial(_compute_bounds, rule=rule, stationary=stationary)
    return run_in_float64(compute_bounds)(data, delta, merged_layout)


_fit_bounds_compiled = jax.jit(_fit_bounds, static_argnames=("rule", "stationary"))


def _compute_bounds(
    data: Dataset,
    delta: Array,
    merged_layout: MergedLayout | None,
    *,
    rule: rules.Rule,
    stationary: bool,
) -> BoundTables:
    horizon, state_count, action_count = data.shape
    pairs = LoggedPairs(data, merged_layout, stationary=stationary, split=rule.splits)
    delta = cast_to_float64(delta)

    def back_up_stage(next_values: ValueBounds, stage: Array) -> tuple[ValueBounds, BoundTables]:
        q_upper, q_lower = pairs.map_formula(
            lambda pair: rule.offline(pair, delta),
            stage,
            upper=next_values.upper,
            lower=next_values.lower,
        )
        chex.assert_shape([q_upper, q_lower], (state_count, action_count))
        return finalize_stage(data, stage, q_upper, q_lower)

    zeros = jnp.zeros(state_count, float)
    terminal_values = ValueBounds(upper=zeros, lower=zeros)
    tables = BoundTables.allocate(data.shape)
    return run_backward_induction(back_up_stage, terminal_values, tables, horizon)


@partial(jax.jit, static_argnames="stationary")
def _fit_floor(
    data: Dataset,
    delta: Array,
    merged_layout: MergedLayout | None,
    q_lower: Array,
    *,
    stationary: bool,
) -> Array:
    compute_floor = partial(_compute_floor, stationary=stationary)
    return run_in_float64(compute_floor)(data, delta, merged_layout, q_lower)


def _compute_floor(
    data: Dataset,
    delta: Array,
    merged_layout: MergedLayout | None,
    q_lower: Array,
    *,
    stationary: bool,
) -> Array:
    """Compute a lower bound `[H+1, S]` on the values of the policy that is greedy in `q_lower`."""
    horizon, state_count, _ = data.shape
    pairs = LoggedPairs(data, merged_layout, stationary=stationary)
    delta = cast_to_float64(delta)

    def back_up_stage(next_floor: Array, stage: Array) -> tuple[Array, Array]:
        q_floor = pairs.map_formula(
            lambda pair: floor.compute_lower_bound(pair, next_floor, delta),
            stage,
            upper=next_floor,
            lower=next_floor,
        )
        return finalize_floor(data, stage, q_floor, safe_actions=q_lower[stage].argmax(1))

    table = jnp.zeros((horizon + 1, state_count), jnp.float32)
    return run_backward_induction(back_up_stage, jnp.zeros(state_count, float), table, horizon)
