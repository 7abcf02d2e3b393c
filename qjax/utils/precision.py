"""Computing in float64 from float32 arrays, whether or not the user has turned x64 on."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching, mlir


def run_in_float64[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function of 32-bit arrays so that the dtype `float` means float64 inside it.

    Its derivatives are computed in the caller's precision.
    """
    wrapped = jax.custom_jvp(trace_with_x64(function))

    @wrapped.defjvp
    def compute_jvp(primals: tuple[object, ...], tangents: tuple[object, ...]) -> tuple[T, T]:
        return wrapped(*primals), jax.jvp(function, primals, tangents)[1]

    return wrapped


def trace_with_x64[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` like `run_in_float64`, without a derivative."""

    def call_function(*arguments: object) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        leaves = list(map(jnp.asarray, leaves))
        with jax.enable_x64():
            trace_function = jax.make_jaxpr(function, return_shape=True)
            traced, shapes = trace_function(*jax.tree.unflatten(structure, leaves))
        return jax.tree.unflatten(jax.tree.structure(shapes), _float64.bind(*leaves, traced=traced))

    return call_function


def _batch_primitive(
    leaves: Sequence[Array], axes: Sequence[int | None], traced: core.ClosedJaxpr
) -> tuple[Sequence[Array], list[int]]:
    results = trace_with_x64(jax.vmap(core.jaxpr_as_fun(traced), axes))(*leaves)
    return results, [0] * len(results)


def _lower_primitive(
    context: mlir.LoweringRuleContext, *leaves: mlir.ir.Value, traced: core.ClosedJaxpr
) -> Sequence[mlir.ir.Value]:
    with jax.enable_x64():
        return mlir.lower_fun(core.jaxpr_as_fun(traced))(context, *leaves)


# JAX batches and lowers a jaxpr after tracing it, when x64 is disabled again. This primitive keeps
# the jaxpr as one operation, whose batching and lowering rules enable x64.
_float64 = core.Primitive("in_float64")
_float64.multiple_results = True
_float64.def_abstract_eval(lambda *_, traced: traced.out_avals)
_float64.def_impl(lambda *leaves, traced: jax.jit(partial(_float64.bind, traced=traced))(*leaves))
batching.primitive_batchers[_float64] = _batch_primitive
mlir.register_lowering(_float64, _lower_primitive)


def cast_to_float64(value: object) -> Array:
    """Cast to float64. Call it inside a function that `run_in_float64` wraps."""
    return jnp.asarray(value).astype(float)


def split_to_float32[T: (np.ndarray, Array)](value: T) -> tuple[T, T]:
    """Split float64 values into the nearest float32 and the rounding error, as a float32."""
    if isinstance(value, np.ndarray):
        nearest = value.astype(np.float32)
    else:
        nearest = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    return nearest.astype(np.float32), (value - nearest).astype(np.float32)


def round_up(value: Array) -> Array:
    """Round to the smallest float32 that is at least `value`."""
    # XLA may drop a round-trip conversion, but never `reduce_precision`.
    nearest = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    rounded = nearest.astype(jnp.float32)
    return replace_primal(rounded, jnp.where(nearest < value, next_up(rounded), rounded))


def next_up(value: Array) -> Array:
    """Compute `jnp.nextafter(value, inf)` for a finite float32, with fewer operations."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(value), jnp.int32)
    return lax.bitcast_convert_type(
        jnp.where(value < 0, bits - 1, (bits & 2**31 - 1) + 1), jnp.float32
    )


def round_down(value: Array) -> Array:
    """Round to the largest float32 that is at most `value`."""
    return 0 - round_up(-value)


def replace_primal(value: Array, primal: Array) -> Array:
    """Return `primal`, with the derivative of `value`."""
    return lax.stop_gradient(primal) + (value - lax.stop_gradient(value))
