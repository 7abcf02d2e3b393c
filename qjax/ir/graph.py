"""A traced formula as a list of operations, and the analysis of their dependencies.

What an operation varies with tells a back end whether to compute it once per run, to cache it until
its pair is next played, or to compute it at every backup.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

# What each input varies with. "pair" includes that pair's counts, and "plan" is anything else that
# may change between two backups.
INPUTS = {
    **dict.fromkeys(("stage", "upper", "lower"), ("stage",)),
    **dict.fromkeys(("n", "reward", "squared_reward"), ("stage", "pair")),
    **dict.fromkeys(("q_upper", "q_lower"), ("stage", "pair", "plan")),  # which nothing caches
    "trusts": ("plan",),
    "repeats": ("stage", "pair", "plan"),
    "episodes": (),
    **dict.fromkeys(("episode", "shared_normal"), ("episode",)),
    "values": ("stage", "values"),
    "next_visits": ("stage", "plan"),
    **dict.fromkeys(("normal", "exponential"), ("stage", "pair", "plan")),
}
ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "abs", "sqrt", "rsqrt", "square", "integer_pow"),
    *("log", "exp", "max", "min", "select_n", "convert_element_type"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
}
ELEMENTWISE = {
    *ARITHMETIC,
    *("pow", "log1p", "expm1", "exp2", "tanh", "logistic", "erf", "cbrt", "sign", "floor"),
    *("ceil", "round", "rem", "clamp", "is_finite"),
}
REDUCTIONS = {"reduce_max": "max", "reduce_min": "min", "reduce_sum": "add"}
WORD_DTYPES = {np.dtype(name) for name in ("float32", "int32", "uint32", "bool")}
RANDOM_INPUTS = ("posterior", "normal", "shared_normal", "exponential")
EXPENSIVE_KINDS = {"expect", "log", "log1p", "exp", "pow", "tanh", "lgamma"}
UNBOUNDED_KINDS = {"div", "log", "log1p", "sqrt", "rsqrt", "pow", "exp"}


class Operation(NamedTuple):
    kind: str  # "input", "constant", "literal", "expect", or the name of a JAX primitive
    operands: tuple[int, ...]  # indices of earlier operations
    params: tuple[tuple[str, Hashable], ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    varies_with: frozenset[str]
    primitive: core.Primitive | None = None
    result_index: int = 0  # among the primitive's results

    def get_param(self, name: str, default: object = None) -> Any:
        return dict(self.params).get(name, default)

    @property
    def is_fixed(self) -> bool:
        """Whether it is constant throughout a run."""
        return self.varies_with <= {"stage"}

    def apply(self, *operands: ArrayLike) -> Array:
        """Evaluate a literal or a JAX primitive."""
        if self.primitive is None:
            return jnp.asarray(self.get_param("value"), self.dtype)
        results = self.primitive.bind(*operands, **dict(self.params))
        return results[self.result_index] if self.primitive.multiple_results else results


@dataclass(frozen=True, repr=False)
class Graph:
    """Equal formulas give equal graphs, and so share compiled programs."""

    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    stationary: bool = False  # whether all stages share their counts
    violations: tuple[int, ...] = ()  # whether the pair contradicts the envelope, if that is tested

    def __repr__(self) -> str:
        # It omits the sets, whose order differs between processes.
        return repr([self.stationary, *((x.kind, x.operands, x.params) for x in self.operations)])

    def interpret[V](
        self, targets: Iterable[int], apply: Callable[[Operation, list[V]], V]
    ) -> list[V]:
        """Evaluate `targets`, with `apply(operation, operand_values)` for each that they need."""
        values: dict[int, V] = {}
        for index in self.find_ancestors(targets):
            operation = self.operations[index]
            values[index] = apply(operation, [values[k] for k in operation.operands])
        return [values[index] for index in targets]

    def find_ancestors(self, targets: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """List the operations that `targets` need, in order, back to the `known` ones."""
        needed, boundary = set(targets), set(known)
        for index in reversed(range(len(self.operations))):
            if index in needed and index not in boundary:
                needed.update(self.operations[index].operands)
        return sorted(needed)

    def find_frontier(
        self, is_precomputable: Callable[[int], bool], extra_targets: tuple[int, ...] = ()
    ) -> list[int]:
        """List the last precomputable operations on the paths to the outputs."""
        precomputable = set(filter(is_precomputable, range(len(self.operations))))
        needed = self.find_ancestors(self.outputs + extra_targets, precomputable)
        return [k for k in needed if k in precomputable and self.operations[k].kind != "literal"]

    @cached_property
    def fixed(self) -> list[int]:
        """The operations to compute before the first episode."""
        return self.find_frontier(lambda k: self.operations[k].is_fixed, self.violations)

    @cached_property
    def cached(self) -> list[int]:
        """The expensive scalar operations that change only when their pair is played."""

        def should_cache(index: int) -> bool:
            operation = self.operations[index]
            return (
                operation.varies_with == get_count_dependencies(self.stationary)
                and (operation.shape, operation.dtype) == ((), np.float32)
                and any(
                    self.operations[k].kind in EXPENSIVE_KINDS
                    for k in self.find_ancestors([index], self.fixed)
                )
            )

        return self.find_frontier(should_cache)

    @cached_property
    def per_episode(self) -> list[int]:
        """The operations that all pairs share within one episode."""
        return self.find_frontier(lambda k: self.operations[k].varies_with == {"episode"})

    def may_be_infinite(self, index: int) -> bool:
        """Return whether a vector over the states can have entries such as 1 / 0."""
        ancestors = (self.operations[k] for k in self.find_ancestors([index]))
        return any(
            x.shape and (x.kind in UNBOUNDED_KINDS or x.get_param("y", 0) < 0) for x in ancestors
        )

    def uses(self, name: str) -> bool:
        """Return whether it reads this input, or takes an expectation with these weights."""
        return any(name in (x.get_param("name"), x.get_param("weights")) for x in self.operations)

    def needs_only(self, elementwise: set[str]) -> bool:
        """Return whether an episode needs only these operations, expectations and reductions."""
        allowed = {*elementwise, *REDUCTIONS, "input", "literal", "expect", "broadcast_in_dim"}
        return all(x.is_fixed or x.kind in allowed for x in self.operations)

    @property
    def is_elementwise(self) -> bool:
        """Whether an episode needs only scalars of 32 bits, and one entry of a vector at a time."""
        indices = self.find_ancestors(self.outputs + self.violations, self.fixed)
        needed = [self.operations[k] for k in indices]
        # Mosaic GPU cannot lower a remainder of floats.
        needs_fmod = any(x.kind == "rem" and x.dtype.kind == "f" and not x.is_fixed for x in needed)
        fits_words = all(len(x.shape) <= 1 and x.dtype in WORD_DTYPES for x in needed)
        return self.needs_only(ELEMENTWISE) and fits_words and not needs_fmod

    def get_draw_index(self, draw: Operation) -> int:
        """Number a posterior draw, so that no other, nor `pair.exponential`, has its stream."""
        return draw.get_param("draw", 0) + self.uses("exponential")

    def is_draw_shared(self, draw: Operation) -> bool:
        """Return whether all stages share a posterior draw, as they do its counts and its prior."""
        return self.stationary and self.operations[draw.operands[1]].varies_with <= {"pair"}

    @property
    def is_random(self) -> bool:
        return any(map(self.uses, RANDOM_INPUTS))

    @property
    def depends_only_on_counts_and_values(self) -> bool:
        return all(x.varies_with <= {"stage", "pair", "values"} for x in self.operations)


def get_count_dependencies(stationary: bool) -> set[str]:
    return {"pair"} if stationary else {"stage", "pair"}
