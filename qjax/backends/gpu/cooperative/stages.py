"""Loops over the stages and pairs of a model, for a group of threads."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qjax.backends.gpu.cooperative.agent import compute_pair
from qjax.backends.gpu.simt.language import (
    Index,
    Table,
    ThreadGroup,
    fold_range,
    loop_range,
    run_if,
    update_if,
)

MAX_UNROLLED_STAGES = 4

Send = Callable[[Array, Array], None]  # an amount to a state of the next stage


def fold_stages[T](
    count: int, step: Callable[[T, Index], T], initial: T, should_unroll: bool = True
) -> T:
    return fold_range(count, step, initial, MAX_UNROLLED_STAGES if should_unroll else 1)


def loop_stages(count: int, body: Callable[[Index], None], should_unroll: bool = True) -> None:
    fold_stages(count, lambda _, stage: body(stage), None, should_unroll)


def loop_owned_pairs(
    group: ThreadGroup, shape: tuple[int, int, int], body: Callable[[Array, Array], None]
) -> None:
    """Call `body(state, pair)` for each pair of this thread's states."""
    _, state_count, action_count = shape

    def loop_actions(state: Array) -> None:
        loop_range(action_count, lambda a: body(state, compute_pair(state, a, state_count)))

    group.loop_owned(state_count, loop_actions)


def propagate_forward[T](
    group: ThreadGroup,
    state_count: int,
    stage_count: int,
    get_initial_amount: Callable[[Array], Array],
    visit_state: Callable[[T, Index, Array, Array, Send], T],
    initial: T,
) -> T:
    """Push int32 amounts, such as episodes, through the stages.

    A state's owner folds `visit_state(carry, stage, state, amount, send)` where the amount is
    not 0. Integer sums make the result independent of the order of the threads.
    """
    amounts = Table((2, state_count), jnp.int32)  # all 0 between calls

    def store_initial_amount(state: Array) -> None:
        amounts[0, state] = get_initial_amount(state)

    def advance_stage(carry: T, stage: Index) -> T:
        def send(amount: Array, next_state: Array) -> None:
            cell = (stage + 1) & 1, next_state
            is_needed = (amount != 0) & (stage + 1 < stage_count)
            run_if(is_needed, lambda: amounts.add_atomically(cell, amount))

        def take_amount(carry: T, state: Array) -> T:
            amount, amounts[stage & 1, state] = amounts[stage & 1, state], 0
            return update_if(
                amount != 0, lambda x: visit_state(x, stage, state, amount, send), carry
            )

        carry = group.fold_owned(state_count, take_amount, carry)
        group.barrier()
        return carry

    group.loop_owned(state_count, store_initial_amount)
    return fold_range(stage_count, advance_stage, initial)
