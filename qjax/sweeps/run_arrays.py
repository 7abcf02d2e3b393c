"""Pytrees whose arrays have one lane of their last axis for each run."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.backends.xla.arrays.lane_mapping import map_over_lanes
from qjax.sweeps.sweep_spec import UNREAD


def stack_trees[Tree](trees: Sequence[Tree], indices: np.ndarray) -> Tree:
    """Stack `trees[index]` for each of `indices`, on a last axis."""
    if len(indices) == 1:  # a model that is set up run by run may be large, so it is not copied
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], trees[indices[0]])
    distinct, inverse = np.unique(indices, return_inverse=True)
    distinct_trees = [trees[index] for index in distinct]
    return jax.tree.map(lambda *leaves: np.stack(leaves, -1).take(inverse, -1), *distinct_trees)


def concatenate_lanes[T](blocks: dict[int, T], block_indices: np.ndarray, lanes: np.ndarray) -> T:
    """Concatenate lane `lanes[i]` of `blocks[block_indices[i]]`, or zeros if that is `UNREAD`."""
    is_read = block_indices != UNREAD
    is_boundary = (np.diff(block_indices) != 0) | ((np.diff(lanes) != 1) & is_read[1:])
    boundaries = [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(lanes)]

    def concatenate_leaf(*leaves: np.ndarray) -> np.ndarray:
        by_index = dict(zip(blocks, leaves, strict=True))
        parts = [
            np.asarray(by_index[block_indices[first]])[
                ..., lanes[first] : lanes[first] + end - first
            ]
            if is_read[first]
            else np.zeros((*leaves[0].shape[:-1], end - first), leaves[0].dtype)
            for first, end in itertools.pairwise(boundaries)
        ]
        return np.concatenate(parts, -1)

    return jax.tree.map(concatenate_leaf, *blocks.values())


def map_over_runs[T](function: Callable[..., T], *arguments: object) -> T:
    """Map a function of one run over the last axis of `arguments`."""
    if jax.tree.leaves(arguments)[0].shape[-1] > 1:
        result = map_over_lanes(function, *arguments)
    else:
        single_run = jax.tree.map(lambda leaf: leaf[..., 0], arguments)
        result = jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], function(*single_run))
    # NumPy has no weak types, and a result must act alike whether or not it passes through NumPy.
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), result)
