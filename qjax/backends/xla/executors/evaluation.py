"""Evaluates a graph for many pairs at once.

A value that has `shape` for one pair has `[*shape, pair]`, and then any lanes. An axis that
it does not vary along has length 1.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qjax.backends.xla.arrays import fusion, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.executors.layouts import DenseLayout, RowLayout, SlotReader
from qjax.ir.graph import ELEMENTWISE, REDUCTIONS, Graph, Operation

PRODUCTS = ("mul", "square", "integer_pow")

GraphValues = dict[int, Array]  # by the index of their operation


class Weights(NamedTuple):
    """Those of an expectation."""

    table: views.Table  # [slot, pair]
    divisor: Array  # [pair]


class GraphInputs(NamedTuple):
    lane_shape: tuple[int, ...]  # empty if there are no lanes
    read_input: Callable[[Operation], Array]  # also for constants
    # From an expectation, and a function that evaluates its prior if it is a posterior draw.
    get_weights: Callable[[Operation, Callable[[], Array]], Weights] | None = None
    layout: RowLayout = DenseLayout()
    propagates_nan: bool = True
    is_hot: bool = False  # whether it runs in every episode, and so is worth long code


def evaluate_graph(
    graph: Graph, targets: Iterable[int], known: GraphValues, inputs: GraphInputs
) -> GraphValues:
    evaluator = _Evaluator(graph, graph.find_ancestors(targets, known), known, inputs)
    return {index: evaluator.evaluate(index) for index in targets}


class _Evaluator:
    """Evaluates on demand, so that expectations share one pass over the counts."""

    def __init__(self, graph: Graph, needed: list[int], known: GraphValues, inputs: GraphInputs):
        self.graph, self.operations, self.needed = graph, graph.operations, needed
        self.inputs, self.values, self.precomputed = inputs, dict(known), set(known)
        self.get_slot_reader = functools.cache(self._make_slot_reader)

    def _make_slot_reader(self, index: int) -> SlotReader:
        if self.operations[index].shape:
            return self.inputs.layout.make_successor_reader(self.evaluate(index))
        return self.inputs.layout.make_pair_reader(self.evaluate(index))

    def evaluate(self, index: int) -> Array:
        if index not in self.values:
            operation = self.operations[index]
            if operation.kind == "expect":
                self.values |= self._compute_expectations(index)
            else:
                self.values[index] = self._apply(operation, operation.shape, self.evaluate)
        return self.values[index]

    def _apply(
        self, operation: Operation, shape: tuple[int, ...], get_operand: Callable[[int], Array]
    ) -> Array:
        batch_rank = 1 + len(self.inputs.lane_shape)
        if operation.kind == "literal":
            return jnp.full((1,) * batch_rank, operation.get_param("value"), operation.dtype)
        if operation.kind in ("input", "constant"):
            return self.inputs.read_input(operation)
        operands = list(map(get_operand, operation.operands))
        if operation.kind in ELEMENTWISE:
            return self._apply_elementwise(operation, jnp.broadcast_arrays(*operands))
        if operation.kind == "broadcast_in_dim" and operands[0].ndim == batch_rank:
            return jnp.broadcast_to(operands[0], shape + operands[0].shape)
        should_fold = (
            operation.kind in REDUCTIONS
            # A maximum is exact in any order, so outside the loop XLA's reduction will do.
            and (self.inputs.is_hot or operation.kind == "reduce_sum")
            and (fusion.is_on_cpu() or len(operands[0]) <= reductions.MAX_REGISTER_TERMS)
            and operands[0].ndim == batch_rank + 1
            and not shape
        )
        if should_fold:
            combine = self._get_combiner(REDUCTIONS[operation.kind])
            return materialize(reductions.reduce_first_axis(combine, operands[0]))
        return _vmap_operation(operation, operands, batch_rank)

    def _get_combiner(self, kind: str) -> Callable[[Array, Array], Array]:
        if kind == "add":
            return operator.add
        if self.inputs.propagates_nan:
            return jnp.maximum if kind == "max" else jnp.minimum
        return reductions.maximum if kind == "max" else reductions.minimum

    def _apply_elementwise(self, operation: Operation, operands: Sequence[Array]) -> Array:
        if operation.kind in ("max", "min"):
            return self._get_combiner(operation.kind)(*operands)
        adds_products = operation.kind in ("add", "sub") and all(
            self.operations[k].kind in PRODUCTS and k not in self.precomputed
            for k in operation.operands
        )
        if adds_products:
            left, right = operands
            return reductions.add_in_order(left, right if operation.kind == "add" else -right)
        if operation.kind == "integer_pow" and operation.get_param("y") == 2:
            return operands[0] * operands[0]
        return operation.apply(*operands)

    def _read_at_slot(self, index: int, slot: views.Index) -> Array:
        """Read a vector over the next states at the one that each pair has in this slot."""
        operation = self.operations[index]
        operand_shapes = {self.operations[k].shape for k in operation.operands}
        should_evaluate_by_slot = (
            bool(operation.shape)
            # Otherwise it would take a whole vector for each pair, or one more gather per slot.
            and ("pair" in operation.varies_with or self.inputs.layout.is_sparse)
            and operation.kind in (*ELEMENTWISE, "broadcast_in_dim")
            and operand_shapes <= {(), operation.shape}
            and index not in self.precomputed
        )
        if should_evaluate_by_slot:
            return self._apply(operation, (), lambda k: self._read_at_slot(k, slot))
        return self.get_slot_reader(index)(slot)

    def _compute_expectations(self, requested: int) -> GraphValues:
        """Compute the `requested` expectation, and all others that are ready, in one pass."""

        def is_ready(index: int) -> bool:
            ancestors = self.graph.find_ancestors(self.operations[index].operands, self.values)
            return all(self.operations[k].kind != "expect" or k in self.values for k in ancestors)

        pending = [k for k in self.needed if self.operations[k].kind == "expect"]
        while not is_ready(requested):
            self.values |= self._compute_expectations(
                next(k for k in pending if k not in self.values)
            )
        ready = [k for k in pending if k not in self.values and is_ready(k)]
        weights = {k: self._get_weights(self.operations[k]) for k in ready}

        def compute_term(index: int, slot: views.Index) -> Array:
            operand = self.operations[index].operands[0]
            weight = views.read_entry(weights[index].table, slot)
            value = self._read_at_slot(operand, slot)
            if self.inputs.propagates_nan and self.graph.may_be_infinite(operand):
                return jnp.where(weight == 0, 0, weight * value)  # a state that it never led to
            return weight.astype(jnp.float32) * value

        def compute_terms(slot: views.Index) -> list[Array]:
            return [compute_term(k, slot) for k in ready]

        compute_terms(0)  # so that what all slots share is computed outside the loop over them
        slot_count = len(weights[ready[0]].table)
        totals = self.inputs.layout.sum_rows(compute_terms, slot_count, self.inputs.is_hot)
        # Dividing last keeps ties exact while all next values are at the same cap.
        return {
            k: reductions.divide_exactly(total, weights[k].divisor)
            for k, total in zip(ready, totals, strict=True)
        }

    def _get_weights(self, expectation: Operation) -> Weights:
        assert self.inputs.get_weights is not None
        return self.inputs.get_weights(expectation, lambda: self.evaluate(expectation.operands[1]))


def _vmap_operation(operation: Operation, operands: list[Array], batch_rank: int) -> Array:
    """Let JAX map any other primitive over the pairs and lanes."""
    if not operands:
        return operation.apply().reshape(*operation.shape, *(1,) * batch_rank)
    batch_shape = jnp.broadcast_shapes(*(x.shape[x.ndim - batch_rank :] for x in operands))
    apply: Callable[..., Array] = operation.apply
    for _ in batch_shape:
        apply = jax.vmap(apply, -1, -1)
    return apply(
        *(jnp.broadcast_to(x, x.shape[: x.ndim - batch_rank] + batch_shape) for x in operands)
    )
