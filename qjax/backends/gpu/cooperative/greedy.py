"""The greedy choice in one state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qjax.backends.gpu.simt.language import Index, fold_range

MAX_UNROLLED_ACTIONS = 4


class Choice(NamedTuple):
    action: Array
    qs: list[Array]  # for each side


def select_greedy(
    compute_qs: Callable[[Index], list[Array]],
    action_count: int,
    side_count: int = 1,
    should_unroll: bool = True,
) -> Choice:
    """Return the lowest action that is best in the first side."""

    def merge_action(best: Choice, action: Index) -> Choice:
        candidate = Choice(jnp.int32(action), compute_qs(action))
        is_first = action == 0
        if is_first is True:
            return candidate
        is_better = (candidate.qs[0] > best.qs[0]) | is_first
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), candidate, best)

    initial = Choice(jnp.int32(0), [jnp.float32(0)] * side_count)
    max_unrolled = MAX_UNROLLED_ACTIONS if should_unroll else 1
    return fold_range(action_count, merge_action, initial, max_unrolled)
