"""The occupancies that the formulas of `agents/epochs.py` need, for a group of threads."""

import jax.numpy as jnp
from jax import Array

from qjax.agents.epochs import compute_visit_allowance
from qjax.backends.gpu.cooperative.agent import Policy, compute_pair
from qjax.backends.gpu.cooperative.backups import StageInputs
from qjax.backends.gpu.cooperative.rows import Slot
from qjax.backends.gpu.cooperative.stages import Send, propagate_forward
from qjax.backends.gpu.simt.language import Index, Table, ThreadGroup, fold_range, get_index
from qjax.backends.xla.executors.epoch_length import FIXED_POINT_SCALE
from qjax.backends.xla.executors.layouts import round_to_fixed_point


def compute_pair_limit(
    group: ThreadGroup,
    inputs: StageInputs,
    policy: Policy,
    *,
    start_counts: Table,
    episode_count: Array,
    eta: Array,
    stage_count: int,
) -> Array:
    """Compute the minimum over pairs of allowance / occupancy, in the empirical model."""
    counts, rows, (_, state_count, action_count) = inputs.counts, inputs.rows, inputs.program.shape
    is_shared = inputs.program.graph.stationary
    total_masses = Table((action_count * state_count,), jnp.float32)  # all 0 between calls

    def visit_state(
        demand: Array, stage: Index, state: Array, occupancy: Array, send: Send
    ) -> Array:
        def send_flow(_: None, slot: Slot) -> None:
            flow = round_to_fixed_point(weight * counts.transitions.total[slot.cell])
            send(flow, jnp.int32(get_index(slot.successor)))

        pair = compute_pair(state, policy(stage, state), state_count)
        mass, n = jnp.float32(occupancy), counts.get_visits(rows, stage, pair)
        weight = mass / jnp.maximum(n, 1)
        rows.fold(stage, pair, send_flow, None)
        if is_shared:
            total_masses[pair] += mass
            return demand
        return jnp.maximum(mass / compute_visit_allowance(n, eta), demand)

    def take_total_masses(demand: Array, state: Array) -> Array:
        def take_mass(demand: Array, action: Index) -> Array:
            pair = compute_pair(state, action, state_count)
            mass, total_masses[pair] = total_masses[pair], 0
            allowance = compute_visit_allowance(counts.get_visits(rows, 0, pair), eta)
            return jnp.maximum(mass / allowance, demand)

        return fold_range(action_count, take_mass, demand)

    scale = FIXED_POINT_SCALE / jnp.maximum(episode_count, 1)
    demand = propagate_forward(
        group,
        state_count,
        stage_count,
        lambda state: round_to_fixed_point(jnp.float32(start_counts[state]) * scale),
        visit_state,
        jnp.float32(0),
    )
    if is_shared:
        demand = group.fold_owned(state_count, take_total_masses, demand)
    (max_demand,) = group.reduce(jnp.maximum, 0.0, demand)
    return FIXED_POINT_SCALE / max_demand
