"""Evaluates a graph in one thread. A vector over the states is read one entry at a time."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.gpu.simt.language import Index, Position, Table, ThreadGroup, fold_vectors
from qjax.ir.graph import Graph, Operation

COMBINERS = {"reduce_max": lax.max, "reduce_min": lax.min, "reduce_sum": lax.add}

type Scalars = dict[int, Array]  # by the index of their operation
type ReadEntry = Callable[[Position], Array]


class Formulas(NamedTuple):
    """A graph at one stage."""

    graph: Graph
    fixed: Mapping[int, Table]  # each [..., stage]
    stage: Index
    read_scalar: Callable[[Operation], Array]  # an input
    read_vector: Callable[[Operation, Position], Array] | None = None
    # From the operation, a reader of its vector, and any other operands.
    expect: Callable[[Operation, ReadEntry, list[Array]], Array] | None = None
    group: ThreadGroup | None = None  # if all its threads evaluate the same, and may share work

    def evaluate(self, targets: Iterable[int], known: Scalars) -> Scalars:
        """Return `known` with the scalars that `targets` need."""
        values = dict(known)
        for index in self.graph.find_ancestors(targets, [*known, *self.fixed]):
            if index not in values and not self.graph.operations[index].shape:
                values[index] = self._compute_scalar(index, values)
        return values

    def _compute_scalar(self, index: int, values: Scalars) -> Array:
        operation = self.graph.operations[index]
        if index in self.fixed:
            return self.fixed[index][self.stage]
        if operation.kind == "input":
            return self.read_scalar(operation)
        if all(k in values for k in operation.operands) and operation.kind != "expect":
            return operation.apply(*(values[k] for k in operation.operands))
        vector, *others = operation.operands
        read_entry = functools.partial(self._read_entry, vector, values)
        if operation.kind == "expect":
            assert self.expect is not None
            return self.expect(operation, read_entry, [values[k] for k in others])
        (length,), combine = self.graph.operations[vector].shape, COMBINERS[operation.kind]
        identity = _get_identity(operation)

        def add_entry(total: Array, position: Position) -> Array:
            return combine(total, read_entry(position))

        # A maximum or a minimum is exact in any order.
        is_divisible = operation.kind != "reduce_sum" and operation.dtype == np.float32
        if self.group is None or not is_divisible or length <= self.group.size:
            return fold_vectors(length, add_entry, identity)
        own_part = self.group.fold_owned(length, add_entry, identity)
        return self.group.reduce(combine, identity, own_part)[0]

    def _read_entry(self, vector: int, values: Scalars, position: Position) -> Array:
        @functools.cache
        def read_entry(index: int) -> Array:
            operation = self.graph.operations[index]
            if not operation.shape:
                return values[index]
            if index in self.fixed:
                return self.fixed[index][position, self.stage]
            if operation.kind == "input":
                assert self.read_vector is not None
                return self.read_vector(operation, position)
            operands = list(map(read_entry, operation.operands))
            is_broadcast = operation.kind == "broadcast_in_dim"
            return operands[0] if is_broadcast else operation.apply(*operands)

        return read_entry(vector)


def _get_identity(reduction: Operation) -> Array:
    if reduction.dtype.kind == "f":
        lowest, highest = -np.inf, np.inf
    else:
        lowest, highest = np.iinfo(reduction.dtype).min, np.iinfo(reduction.dtype).max
    identities = {"reduce_max": lowest, "reduce_min": highest, "reduce_sum": 0}
    return jnp.asarray(identities[reduction.kind], reduction.dtype)
