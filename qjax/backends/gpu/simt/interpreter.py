"""Walks the jaxpr of one thread, for a `Machine` that gives its operations a meaning."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax.extend import core

from qjax.backends.gpu.simt.geometry import Geometry
from qjax.backends.gpu.simt.language import Access, Table
from qjax.backends.gpu.simt.memory import MemoryPlan, Placement
from qjax.ir.graph import REDUCTIONS
from qjax.ir.tracing import CALLEE_PARAMS

# On a scalar, these do nothing.
IDENTITIES = {"broadcast_in_dim", "copy", "reduce_or", "reshape", *REDUCTIONS}


class Kernel(NamedTuple):
    phases: list[Any]  # closed jaxprs, which each thread runs in order
    geometry: Geometry
    memory: MemoryPlan
    placements: dict[Table, Placement]  # those of `memory`, and the ranges that are copied
    run_count: int  # in whole blocks


class Address[V](NamedTuple):
    access: Access
    placement: Placement
    indices: list[V | int]
    dynamic: V | None  # the word in the run's row is `dynamic + static`
    static: int


class Machine[V](Protocol):
    """Its values `V` each stand for one scalar in every thread."""

    def make_constant(self, value: np.ndarray) -> V: ...

    def apply(
        self,
        primitive: core.Primitive,
        operands: list[V],
        dtypes: Sequence[np.dtype],
        **params: Any,
    ) -> V:
        """Apply an elementwise primitive. `dtypes` are those of the operands, then the result's."""

    def round_once(self, value: V) -> V:
        """Return `value`, which must not be fused into the operations that use it."""

    def loop(
        self,
        condition: Callable[[list[V]], V],
        body: Callable[[list[V]], list[V]],
        initial: list[V],
    ) -> list[V]: ...

    def branch(
        self, condition: V, branches: Sequence[Callable[[], list[V]]], dtypes: list[np.dtype]
    ) -> list[V]:
        """Run the first of two branches if the int32 `condition` is 0, and else the second."""

    def load(self, address: Address[V]) -> list[V]: ...

    def store(self, address: Address[V], value: V) -> None: ...

    def atomic_add(self, address: Address[V], value: V) -> None: ...

    def get_lane(self) -> V: ...

    def barrier(self) -> None: ...

    def vote_any(self, condition: V) -> V: ...


def iterate_accesses(jaxpr: Any) -> Iterator[tuple[Access, bool]]:
    """Yield each access in `jaxpr`, with whether it writes."""
    for equation in jaxpr.eqns:
        if "access" in equation.params:
            yield equation.params["access"], equation.primitive.name != "load"
        for inner in core.jaxprs_in_params(equation.params):
            yield from iterate_accesses(inner)


class Interpreter[V](NamedTuple):
    machine: Machine[V]
    placements: dict[Table, Placement]

    def run(self, closed_jaxpr: Any, *arguments: V) -> list[V]:
        jaxpr = closed_jaxpr.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            values[variable] = self.machine.make_constant(np.asarray(value, variable.aval.dtype))

        def read(variable: Any) -> V:
            dtype = variable.aval.dtype
            if isinstance(variable, core.Literal):
                return self.machine.make_constant(np.asarray(variable.val, dtype))
            return values[variable]

        for equation in jaxpr.eqns:
            if shapes := [x.aval.shape for x in equation.outvars if x.aval.shape]:
                raise NotImplementedError(
                    f"a thread has only scalars, but {equation.primitive} gives shape {shapes[0]}"
                )
            results = self._run_equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _run_equation(self, equation: Any, operands: list[V]) -> list[V]:
        machine, params = self.machine, equation.params
        result_dtypes = [x.aval.dtype for x in equation.outvars]
        match equation.primitive.name:
            case name if name in CALLEE_PARAMS:
                return self.run(params[CALLEE_PARAMS[name]], *operands)
            case name if name in IDENTITIES:
                return operands
            case "xla_metadata_value":  # from `fusion.materialize`
                return [machine.round_once(*operands)]
            case "while":
                return self._run_while(operands, **params)
            case "cond":
                branches = [
                    partial(self.run, branch, *operands[1:]) for branch in params["branches"]
                ]
                return machine.branch(operands[0], branches, result_dtypes)
            case "load":
                return machine.load(self._locate(params["access"], operands))
            case "store":
                machine.store(self._locate(params["access"], operands[:-1]), operands[-1])
            case "atomic_add":
                machine.atomic_add(self._locate(params["access"], operands[:-1]), operands[-1])
            case "get_lane":
                return [machine.get_lane()]
            case "barrier":
                machine.barrier()
            case "vote_any":
                return [machine.vote_any(*operands)]
            case _:
                dtypes = [*(x.aval.dtype for x in equation.invars), *result_dtypes]
                return [machine.apply(equation.primitive, operands, dtypes, **params)]
        return []

    def _run_while(
        self,
        operands: list[V],
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[V]:
        end = cond_nconsts + body_nconsts
        return self.machine.loop(
            lambda carry: self.run(cond_jaxpr, *operands[:cond_nconsts], *carry)[0],
            lambda carry: self.run(body_jaxpr, *operands[cond_nconsts:end], *carry),
            operands[end:],
        )

    def _locate(self, access: Access, dynamic_indices: list[V]) -> Address[V]:
        def apply_to_indices(primitive: core.Primitive, left: V, right: V | int) -> V:
            if isinstance(right, int):
                right = self.machine.make_constant(np.asarray(right, np.int32))
            return self.machine.apply(primitive, [left, right], [np.dtype(np.int32)] * 3)

        remaining = iter(dynamic_indices)
        indices = [next(remaining) if index is None else index for index in access.indices]
        placement = self.placements[access.table]
        return Address(
            access, placement, indices, *placement.compute_address(indices, apply_to_indices)
        )
