"""A `jax.vmap` that keeps the mapped axis last in every intermediate array.

`jax.vmap` moves that axis to the front at most operations. XLA:CPU vectorises only along the last
axis, which is then a few states or actions long.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from qjax.ir.graph import ELEMENTWISE
from qjax.ir.tracing import CALLEE_PARAMS
from qjax.utils.precision import trace_with_x64

BROADCASTING = {*ELEMENTWISE, "shift_left", "shift_right_logical", "shift_right_arithmetic"}


def map_over_lanes[T](function: Callable[..., T], *arguments: object) -> T:
    """Compute `jax.vmap(function, in_axes=-1, out_axes=-1)(*arguments)`."""
    leaves = jax.tree.leaves(arguments)
    lane_count = leaves[0].shape[-1]
    single_lane = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), arguments)
    # A new function each time, as JAX would not notice that a global of the user's has changed.
    traced, shapes = jax.make_jaxpr(functools.partial(function), return_shape=True)(*single_lane)
    results = _add_lanes(_evaluate_jaxpr(traced, lane_count, *leaves), traced.out_avals, lane_count)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _has_lanes(value: Array, lane_type: Any) -> bool:
    """A value that is equal in all lanes has no lane axis."""
    return jnp.ndim(value) > lane_type.ndim


def _add_lanes(values: Sequence[Array], lane_types: Sequence[Any], lane_count: int) -> list[Array]:
    return [
        value
        if _has_lanes(value, lane_type)
        else lax.broadcast_in_dim(value, (*lane_type.shape, lane_count), range(lane_type.ndim))
        for value, lane_type in zip(values, lane_types, strict=True)
    ]


def _evaluate_jaxpr(closed_jaxpr: Any, lane_count: int, *arguments: Array) -> list[Array]:
    jaxpr = closed_jaxpr.jaxpr
    values = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*closed_jaxpr.consts, *arguments), strict=True)
    )

    def get_value(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    # `fusion` tags a call through its results, and such a call must not be inlined.
    tags = [equation for equation in jaxpr.eqns if equation.primitive.name == "xla_metadata_value"]
    tagged_ids = {id(tag.invars[0]) for tag in tags}
    for equation in jaxpr.eqns:
        evaluate = functools.partial(_evaluate_equation, equation, lane_count)
        if equation.primitive.name == "jit" and not tagged_ids.isdisjoint(
            map(id, equation.outvars)
        ):
            evaluate = jax.jit(evaluate)  # type: ignore[assignment]
        operands = list(map(get_value, equation.invars))
        with equation.ctx.manager:
            results = evaluate(operands)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value, jaxpr.outvars))


def _evaluate_equation(equation: Any, lane_count: int, operands: list[Array]) -> Sequence[Array]:
    primitive, params = equation.primitive, equation.params
    lane_types = [variable.aval for variable in equation.invars]

    def apply_primitive(*operands: Array) -> Sequence[Array]:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    axes = [-1 if _has_lanes(*pair) else None for pair in zip(operands, lane_types, strict=True)]
    if not any(axes):
        return apply_primitive(*operands)
    if primitive.name == "scan":
        return _evaluate_scan(equation, lane_count, operands)
    if primitive.name in CALLEE_PARAMS:
        call = functools.partial(_evaluate_jaxpr, params[CALLEE_PARAMS[primitive.name]], lane_count)
        if primitive.name == "in_float64":
            return trace_with_x64(call)(*operands)
        return call(*operands)
    shape = (*equation.outvars[0].aval.shape, lane_count) if equation.outvars else ()
    # `jax.vmap` would move the lanes in these. It keeps them in most others, such as reductions.
    match primitive.name:
        case name if name in BROADCASTING:
            operands = _add_lanes(operands, lane_types, lane_count)
            return apply_primitive(*(jnp.broadcast_to(x, shape) for x in operands))
        case "broadcast_in_dim":
            kept_axes = (*params["broadcast_dimensions"], len(shape) - 1)
            return [lax.broadcast_in_dim(operands[0], shape, kept_axes)]
        case "reshape" | "squeeze" if primitive.name == "squeeze" or params["dimensions"] is None:
            return [operands[0].reshape(shape)]
        case "concatenate" | "stack" | "unstack":
            return apply_primitive(*_add_lanes(operands, lane_types, lane_count))
        case "dynamic_slice" if not any(axes[1:]):
            table, *start = operands
            return [lax.dynamic_slice(table, [*start, jnp.zeros_like(start[0])], shape)]
        case "dynamic_update_slice" if not any(axes[2:]):
            table, update = _add_lanes(operands[:2], lane_types[:2], lane_count)
            return apply_primitive(table, update, *operands[2:], jnp.zeros_like(operands[2]))
    return jax.vmap(apply_primitive, axes, -1)(*operands)


def _evaluate_scan(equation: Any, lane_count: int, operands: list[Array]) -> list[Array]:
    body = equation.params["jaxpr"]

    # The parameters that hold these counts differ between versions of JAX.
    def count_stacked(variables: Sequence[Any], body_types: Sequence[Any]) -> int:
        return sum(x.aval.ndim > y.ndim for x, y in zip(variables, body_types, strict=True))

    carry_count = len(body.out_avals) - count_stacked(equation.outvars, body.out_avals)
    xs_start = len(operands) - count_stacked(equation.invars, body.in_avals)
    carry_start = xs_start - carry_count
    counters = _find_counters(body.jaxpr, carry_start, carry_count)

    def add_carry_lanes(carry: list[Array]) -> list[Array]:
        """Add lanes to all but the loop's counters, with which a read would become a gather."""
        with_lanes = _add_lanes(carry, body.out_avals[:carry_count], lane_count)
        return [carry[k] if k in counters else with_lanes[k] for k in range(carry_count)]

    def run_body(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _evaluate_jaxpr(body, lane_count, *operands[:carry_start], *carry, *xs)
        return add_carry_lanes(results[:carry_count]), results[carry_count:]

    carry, ys = lax.scan(
        run_body,
        add_carry_lanes(operands[carry_start:xs_start]),
        operands[xs_start:],
        length=equation.params["length"],
        reverse=equation.params["reverse"],
    )
    return [*carry, *ys]


def _find_counters(body: Any, carry_start: int, carry_count: int) -> set[int]:
    """Find the carries that a loop's body updates by one operation with literals."""
    return {
        index
        for index in range(carry_count)
        for equation in body.eqns
        if equation.outvars == [body.outvars[index]]
        and [x for x in equation.invars if not isinstance(x, core.Literal)]
        == [body.invars[carry_start + index]]
    }
