"""Sums, maxima and loops, in forms that compile to fast code and round alike in every layout."""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.xla.arrays import fusion
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.arrays.views import BlockIndex, Index, Table, expand_leading_axes, read_entry

MAX_UNROLLED_TERMS = 32  # longer folds become loops, which bounds the time to compile
MAX_REGISTER_TERMS = 12  # longer sums go through memory, one block of terms at a time
MAX_STRAIGHT_LINE_TERMS = 24
BLOCK_SIZES = (4, 5, 6, 7)
# A loop keeps sums of these total widths in registers, if its blocks are of this size.
SHORT_BLOCK_WIDTHS, SHORT_BLOCK_SIZE = range(56, 65), 2
VECTOR_LENGTH = 8
MAX_VECTORIZED_REDUCTION = 32


def fold_indices[T](combine: Callable[[T, Index], T], initial: T, first: int, count: int) -> T:
    """Fold the indices from `first` up to `count` into `initial`, in order."""

    def fold_unrolled(result: T, offset: int | Array, terms: int) -> T:
        for k in range(terms):
            result = combine(result, offset + k)
        return result

    if count - first <= MAX_UNROLLED_TERMS:
        return fold_unrolled(initial, first, count - first)
    size = MAX_UNROLLED_TERMS // 2
    chunks, head = divmod(count - first, size)
    return lax.fori_loop(
        jnp.int32(0),
        jnp.int32(chunks),
        lambda chunk, result: fold_unrolled(result, first + head + chunk * size, size),
        fold_unrolled(initial, first, head),
    )


def sum_terms[T](term: Callable[[Index], T], count: int, is_hot: bool = True) -> T:
    """Sum `term(k)` for k below `count`. Several sums in a tuple overlap in time.

    Terms are added in order, so that it rounds alike with or without lanes, and with or without
    the terms that are zero.
    """

    def add_terms(result: T, indices: Iterable[Index]) -> T:
        return jax.tree.map(lambda *xs: sum(xs[1:], xs[0]), result, *map(term, indices))

    def add_block(block: Array, result: T) -> T:
        return add_terms(result, (BlockIndex(block, size, k) for k in range(size)))

    if count <= MAX_REGISTER_TERMS:
        return jax.tree.map(add_in_order, *map(term, range(count)))
    if not fusion.is_on_cpu():  # one reduction, in whatever order
        return jax.tree.map(
            lambda terms: terms.sum(0, dtype=terms.dtype), map_first_axis(term, make_indices(count))
        )
    size = next((size for size in BLOCK_SIZES if count % size == 0), BLOCK_SIZES[0])
    zero = jax.tree.map(jnp.zeros_like, term(0))
    totals = jax.tree.leaves(zero)
    width = len(totals[0]) if totals[0].ndim == 1 else 0
    if has_short_blocks := width * len(totals) in SHORT_BLOCK_WIDTHS:
        size = SHORT_BLOCK_SIZE
    # Unrolled blocks are faster than a loop, but worth their code only on one run's long vectors.
    if not is_hot or count > MAX_STRAIGHT_LINE_TERMS or width <= VECTOR_LENGTH or has_short_blocks:
        result = lax.fori_loop(np.uint32(0), np.uint32(count // size), add_block, zero)
        return add_terms(result, range(count - count % size, count))
    result = jax.tree.map(add_in_order, *map(term, range(size)))
    for first in range(size, count, size):
        result = add_terms(materialize(result), range(first, min(first + size, count)))
    return result


def compute_running_sums(terms: Array, groups: Array, reverse: bool = False) -> tuple[Array, Array]:
    """Compute the inclusive and exclusive prefix sums within each contiguous group, in order."""

    def add_item(
        carry: tuple[Array, Array], item: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        before = jnp.where(item[1] == carry[1], carry[0], 0)
        return (before + item[0], item[1]), (before + item[0], before)

    return lax.scan(add_item, (jnp.float32(0), groups[0]), (terms, groups), reverse=reverse)[1]


def make_indices(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.uint32)


def add_in_order(*products: Array) -> Array:
    """Add so that the sum rounds alike with or without lanes."""
    if not (fusion.is_on_cpu() and jnp.issubdtype(products[0].dtype, jnp.floating)):
        return functools.reduce(operator.add, products)
    # A compiler may fuse either product of ab + cd into the sum. From an opaque zero, each sum
    # has one product to fuse.
    return sum(products, fusion.prevent_constant_folding(jnp.zeros((), products[0].dtype)))


def compute_expectation(rows: Table, values: Array) -> Array:
    """Sum `rows[k] * values[k]` over the slots k."""

    def compute_term(k: Index) -> Array:
        weight = read_entry(rows, k)
        return weight * expand_leading_axes(read_entry(values, k), weight.shape)

    return sum_terms(compute_term, len(rows))


def divide_exactly(total: Array, count: Array) -> Array:
    """Divide exactly if the quotient is a float32, so that equal means tie on a GPU too."""
    if fusion.is_on_cpu():
        return total / count
    inverse = 1 / count
    rough = total * inverse
    return rough + (total - rough * count) * inverse


def maximum(left: Array, right: Array | int) -> Array:
    """Take one instruction on either device. On a CPU, return `right` if either is NaN."""
    return jnp.where(left > right, left, right) if fusion.is_on_cpu() else jnp.maximum(left, right)


def minimum(left: Array, right: Array | int) -> Array:
    return jnp.where(left < right, left, right) if fusion.is_on_cpu() else jnp.minimum(left, right)


def reduce_first_axis(combine: Callable[[Array, Array], Array], table: Array) -> Array:
    return fold_indices(
        lambda result, k: combine(read_entry(table, k), result), table[0], 1, len(table)
    )


def are_all_zero(flags: Array) -> Array:
    """Reduce integer `flags` over their first two axes, which leaves any lanes."""
    if flags.ndim == 2:
        return flags.sum() == 0
    return reduce_first_axis(jnp.bitwise_or, reduce_first_axis(jnp.bitwise_or, flags)) == 0


def have_difference(left: Array, right: Array) -> Array:
    """Return whether two integer vectors differ. XLA splits a long reduction into scalar code."""
    width = min(len(left), MAX_VECTORIZED_REDUCTION)

    def merge_window(bits: Array, window: Index) -> Array:
        assert not isinstance(window, BlockIndex)
        start = jnp.minimum(np.uint32(len(left) - width), window * width)
        return bits | lax.dynamic_slice_in_dim(left ^ right, start, width)

    zeros = jnp.zeros(width, left.dtype)
    return jnp.bitwise_or.reduce(fold_indices(merge_window, zeros, 0, -(-len(left) // width))) != 0


def select_greedy(q: Array, *others: Array) -> list[Array]:
    """Return each state's lowest best action in `q[A, S]`, its value, and its entry in `others`."""

    def merge_best(best: list[Array], action: Index) -> list[Array]:
        candidate = jnp.int32(action), *(read_entry(table, action) for table in (q, *others))
        merged = [
            jnp.where(candidate[1] > best[1], *pair) for pair in zip(candidate, best, strict=True)
        ]
        return [merged[0], maximum(candidate[1], best[1]), *merged[2:]]

    first = [jnp.zeros(q.shape[1:], jnp.int32), *(table[0] for table in (q, *others))]
    return fold_indices(merge_best, first, 1, len(q))


def should_unroll(stages: int) -> bool:
    """On a GPU a loop splits an episode into more launches than its unrolled stages take."""
    return not fusion.is_on_cpu() and stages <= MAX_UNROLLED_TERMS


def loop_over_stages[T](
    step: Callable[[T, Array], T], initial: T, stages: int, may_unroll: bool = True
) -> T:
    """Apply `step` at each stage number, for steps that read their tables through views."""
    if stages <= 0:
        return initial
    if may_unroll and should_unroll(stages):
        return functools.reduce(step, range(stages), initial)  # type: ignore[arg-type]
    if fusion.is_on_cpu():
        return lax.fori_loop(np.uint32(0), np.uint32(stages), lambda h, x: step(x, h), initial)
    # If XLA could see the counter, the host would work out slices, and wait at every iteration.
    one = fusion.prevent_constant_folding(jnp.uint32(1))
    return lax.while_loop(
        lambda x: x[0] < stages, lambda x: (x[0] + one, step(x[1], x[0])), (0 * one, initial)
    )[1]


def map_first_axis[T](function: Callable[..., T], *arrays: object) -> T:
    """Map along the first axis. On a CPU this is a loop, so that branches really skip work."""
    if fusion.is_on_cpu():
        return lax.map(lambda items: function(*items), arrays)
    return jax.vmap(function)(*arrays)
