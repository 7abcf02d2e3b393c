"""`map_over_lanes`, against a Python loop over the lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from qjax.backends.xla.arrays.fusion import add_fusion_barrier
from qjax.backends.xla.arrays.lane_mapping import map_over_lanes
from qjax.utils.precision import cast_to_float64, run_in_float64


def write_running_sums(table, _):
    def write_row(index, carry):
        total, sums = carry
        total += table[index]
        return total, lax.dynamic_update_index_in_dim(sums, total, index, 0)

    return lax.fori_loop(0, len(table), write_row, (jnp.zeros(3), jnp.zeros((3, 3))))


def scan_from_index(table, index):
    def read_row(counter, row):
        return counter + 1, (row * table[counter % 3], jnp.float32(1))

    return lax.scan(read_row, index, table, reverse=True)


FUNCTIONS = {
    "shapes": lambda x, i: (jnp.stack([x, x.T])[:, None].reshape(6, 3), jnp.append(x[1], 7.0) * i),
    "constant": lambda x, i: jnp.arange(3),
    "indices": lambda x, i: (x[i], x.at[i].set(0), x.argmax(1), jnp.sort(x, 0)),
    "fori_loop": write_running_sums,
    "scan": scan_from_index,
    "cond": lambda x, i: lax.cond(i > 0, jnp.sum, jnp.max, x),
    "while_loop": lambda x, i: lax.while_loop(lambda k: k < 5, lambda k: k + 2, i),
    "barrier": lambda x, i: add_fusion_barrier(x + i) * 2,
    "float64": run_in_float64(lambda x, i: jnp.float32(cast_to_float64(x) + 2.0**40 - 2.0**40)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_map_over_lanes_matches_each_lane(name):
    # Every axis has length 3, so that one in the wrong position changes values and not shapes.
    tables = np.random.default_rng(0).permutation(27).astype(np.float32).reshape(3, 3, 3)
    indices = np.int32([2, 0, 1])
    actual = jax.jit(lambda *arrays: map_over_lanes(FUNCTIONS[name], *arrays))(tables, indices)
    compute_lane = jax.jit(FUNCTIONS[name])
    lanes = [compute_lane(tables[..., lane], indices[lane]) for lane in range(3)]
    jax.tree.map(assert_array_equal, actual, jax.tree.map(lambda *x: np.stack(x, -1), *lanes))
