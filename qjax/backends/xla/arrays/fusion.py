"""Control over what XLA computes together, through its internal attributes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from qjax.backends import devices
from qjax.utils import memory

ONE_KERNEL = {"xla_cpu_small_call": "true"}
BODIES = {"while": "body_jaxpr", "scan": "jaxpr", "cond": "branches", "jit": "jaxpr"}
LARGE_BYTES = 2**18  # that an operation must touch for XLA to think it worth a thread


def is_on_cpu() -> bool:
    return devices.get_current_device().is_cpu


@jax.jit
def materialize_array(array: Array) -> Array:
    return array


def materialize[T](tree: T) -> T:
    """Compute `tree` once, for speed. On a GPU, that would cost a launch and is not worth one."""
    return add_fusion_barrier(tree) if is_on_cpu() else tree


def add_fusion_barrier[T](tree: T) -> T:
    """Stop XLA from recomputing a value in every consumer, which may round differently."""
    if not is_on_cpu():
        return lax.optimization_barrier(tree)
    # XLA:CPU cannot put optimization barriers in a single kernel on JAX 0.11. It never fuses
    # across a call that it may not inline.
    return jax.tree.map(
        lambda leaf: set_xla_metadata(materialize_array(leaf), inlineable="false"), tree
    )


def prevent_constant_folding[T](constant: T) -> T:
    """Hide the value of a constant from the compiler."""
    return add_fusion_barrier(lax.optimization_barrier(constant))


def compile_as_one_kernel[T](function: Callable[..., T]) -> Callable[..., T]:
    """Have XLA:CPU compile a function whole, where it would dispatch each operation by itself.

    XLA tags its own small loops in this way. Such a kernel cannot sort, scatter or call out, nor,
    before JAX 0.12, reduce a large array of floats.
    """

    if jax.__version_info__ >= (0, 12):
        kernel = _make_call(_compile_per_loop(function), **ONE_KERNEL)
    else:
        kernel = _make_call(_make_call(function), **ONE_KERNEL)

    def call_kernel(*args: object) -> T:
        if not is_on_cpu():
            return function(*args)
        # JAX 0.11 aborts on a kernel with an unused argument, and the inner call uses all
        # but those that XLA can see are constant. JAX 0.12 lets an earlier loop overwrite an
        # argument that it also started from, unless a barrier stands between them.
        return kernel(*prevent_constant_folding(args))

    return call_kernel


def _make_call[T](callee: Callable[..., T], **tags: str) -> Callable[..., T]:
    compiled = jax.jit(callee)
    return lambda *args: set_xla_metadata(compiled(*args), inlineable="false", **tags)


def _compile_per_loop[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make the body of each loop and branch that touches large arrays a kernel of its own.

    On a machine with several cores, JAX 0.12 splits a kernel if such a body has two operations
    that could run at once. It then dispatches each, which takes up to a hundred times as long. It
    does not look inside a body that is one kernel already.
    """

    def call_rewritten(*args: object) -> T:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_insert_kernel_calls(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call_rewritten


def _insert_kernel_calls(closed: Any, is_body: bool = False) -> Any:
    def rewrite_equation(equation: Any) -> Any:
        params = dict(equation.params)
        if _count_bytes(equation) >= LARGE_BYTES and (name := BODIES.get(equation.primitive.name)):
            inner = functools.partial(
                _insert_kernel_calls, is_body=equation.primitive.name != "jit"
            )
            body = params[name]
            params[name] = tuple(map(inner, body)) if isinstance(body, tuple) else inner(body)
        return equation.replace(params=params)

    closed = closed.replace(
        jaxpr=closed.jaxpr.replace(eqns=list(map(rewrite_equation, closed.eqns)))
    )
    # LLVM optimises the inner code again for each kernel around it, so none is added needlessly.
    if not is_body or _is_chain_of_loops(closed.jaxpr):
        return closed
    return jax.make_jaxpr(_make_call(core.jaxpr_as_fun(closed), **ONE_KERNEL))(*closed.in_avals)


def _is_chain_of_loops(jaxpr: Any) -> bool:
    """Return whether only loops touch large arrays, and each depends on the previous one."""
    dependent_ids: set[int] | None = None
    for equation in jaxpr.eqns:
        is_dependent = dependent_ids is None or not dependent_ids.isdisjoint(
            map(id, equation.invars)
        )
        if _count_bytes(equation) >= LARGE_BYTES:
            if not is_dependent or equation.primitive.name not in ("while", "scan"):
                return False
            dependent_ids = set(map(id, equation.outvars))
        elif dependent_ids is not None and is_dependent:
            dependent_ids.update(map(id, equation.outvars))
    return True


def _count_bytes(equation: Any) -> int:
    return memory.count_bytes([variable.aval for variable in (*equation.invars, *equation.outvars)])
