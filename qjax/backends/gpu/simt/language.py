"""What a kernel's body is written in: scalar `jnp` for one thread, tables, and barriers.

The threads of one run form a `ThreadGroup`, and exchange data only through its tables.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.hijax import control_flow_allowed_effects
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

VECTOR_WIDTH = 4  # the 32-bit words that one instruction can load
MAX_UNROLLED_VECTORS = 6

type Index = Array | int


class _ThreadEffect(core.Effect):
    """Keeps JAX from dropping or moving an operation that threads observe."""


control_flow_allowed_effects.add_type(_ThreadEffect)
_EFFECT = _ThreadEffect()


def _define_primitive(name: str, list_dtypes: Callable[..., list[Any]]) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, **params: (
            [jax.core.ShapedArray((), dtype) for dtype in list_dtypes(**params)],
            {_EFFECT},
        )
    )
    return primitive


class Access(NamedTuple):
    """The static part of a load or a store. Its operands start with the indices that are None."""

    table: "Table"
    indices: tuple[int | None, ...]
    vector_axis: int | None = None  # of a load of `VECTOR_WIDTH` consecutive entries

    @property
    def width(self) -> int:
        return 1 if self.vector_axis is None else VECTOR_WIDTH


load_p = _define_primitive("load", lambda access: [access.table.word_dtype] * access.width)
store_p = _define_primitive("store", lambda access: [])
atomic_add_p = _define_primitive("atomic_add", lambda access: [])
get_lane_p = _define_primitive("get_lane", lambda: [np.int32])
barrier_p = _define_primitive("barrier", lambda: [])
vote_any_p = _define_primitive("vote_any", lambda: [np.bool])


@dataclass(frozen=True)
class VectorIndex:
    """An index whose loads are shared with its neighbours, as one vector for each table."""

    first: Index  # a multiple of `VECTOR_WIDTH`
    offset: int
    loaded: dict[object, tuple[list[Array], object]] = field(repr=False)

    @property
    def value(self) -> Index:
        return self.first + self.offset


type Position = Index | VectorIndex


def get_index(position: Position) -> Index:
    return position.value if isinstance(position, VectorIndex) else position


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Table:
    """An array in memory. It starts as zeros, unless the launch gives it contents.

    An axis of length 1 takes any index.

    Attributes:
        shape, dtype: those of one run's array.
        is_common: whether all runs read one copy.
        is_cold: whether it is accessed too rarely to be worth shared memory.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike
    is_common: bool = False
    is_cold: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def word_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.dtype == np.bool else self.dtype)

    def __getitem__(self, positions: Position | tuple[Position, ...]) -> Array:
        positions = positions if isinstance(positions, tuple) else (positions,)
        for axis, position in enumerate(positions):
            if isinstance(position, VectorIndex) and self.shape[axis] > 1:
                indices = *positions[:axis], position.first, *positions[axis + 1 :]
                key = self, *(x if isinstance(x, int) else (id(x),) for x in indices)
                if key not in position.loaded:  # the entry keeps those ids in use
                    position.loaded[key] = self._bind(load_p, indices, vector_axis=axis), indices
                return position.loaded[key][0][position.offset].astype(self.dtype)
        return self._bind(load_p, positions)[0].astype(self.dtype)

    def __setitem__(self, positions: Position | tuple[Position, ...], value: ArrayLike) -> None:
        positions = positions if isinstance(positions, tuple) else (positions,)
        self._bind(store_p, positions, jnp.asarray(value, self.word_dtype))

    def add_atomically(self, positions: tuple[Position, ...], amount: ArrayLike) -> None:
        """Add to an int32 entry, so that the sum does not depend on the order of the threads."""
        assert self.dtype == np.int32
        self._bind(atomic_add_p, positions, jnp.asarray(amount, np.int32))

    def _bind(
        self,
        primitive: core.Primitive,
        positions: tuple[Position, ...],
        *values: Array,
        vector_axis: int | None = None,
    ) -> list[Array]:
        indices = [
            0 if length == 1 else get_index(position)
            for position, length in zip(positions, self.shape, strict=True)
        ]
        static = tuple(index if isinstance(index, int) else None for index in indices)
        dynamic = (index.astype(np.int32) for index in indices if not isinstance(index, int))
        return primitive.bind(*dynamic, *values, access=Access(self, static, vector_axis))


def fold_range[T](
    count: Index, step: Callable[[T, Index], T], initial: T, max_unrolled: int = 1
) -> T:
    """Fold the indices below `count`. The assembler is told to unroll nothing more."""
    if isinstance(count, int) and count <= max_unrolled:
        for index in range(count):
            initial = step(initial, index)
        return initial
    _, result = lax.while_loop(
        lambda carry: carry[0] < count,
        lambda carry: (carry[0] + 1, step(carry[1], carry[0])),
        (jnp.int32(0), initial),
    )
    return result


def loop_range(count: Index, body: Callable[[Index], None], max_unrolled: int = 1) -> None:
    fold_range(count, lambda _, index: body(index), None, max_unrolled)


def fold_vectors[T](count: int, step: Callable[[T, VectorIndex], T], initial: T) -> T:
    """Fold the indices below `count`, in order. `step` must not write what it reads by them."""

    def fold_vector(carry: T, vector: Index, width: int = VECTOR_WIDTH) -> T:
        first, loaded = vector * VECTOR_WIDTH, dict[object, tuple[list[Array], object]]()
        for offset in range(width):
            carry = step(carry, VectorIndex(first, offset, loaded))
        return carry

    vector_count, remainder = divmod(count, VECTOR_WIDTH)
    result = fold_range(vector_count, fold_vector, initial, MAX_UNROLLED_VECTORS)
    return fold_vector(result, vector_count, remainder)


def update_if[T](condition: Array | bool, update: Callable[[T], T], value: T) -> T:
    """Return `update(value)` in the threads where `condition` holds, and else `value`."""
    if isinstance(condition, bool):
        return update(value) if condition else value
    return lax.cond(condition, lambda: update(value), lambda: value)


def run_if(condition: Array | bool, body: Callable[[], None]) -> None:
    update_if(condition, lambda _: body(), None)


@dataclass(frozen=True)
class ThreadGroup:
    """The `size` threads of one run.

    Several small groups share a warp and its barriers. So only `vote_any`, or a value that all runs
    share, may decide whether a barrier is reached.
    """

    size: int

    @property
    def lane(self) -> Array:
        """This thread's index in the group."""
        return get_lane_p.bind()[0]

    def barrier(self) -> None:
        """Order the group's earlier memory accesses before its later ones."""
        barrier_p.bind()

    def vote_any(self, condition: Array) -> Array:
        """Return whether `condition`, which all of a group agree on, holds in any group nearby."""
        return vote_any_p.bind(condition)[0]

    def fold_owned[T](self, count: Index, step: Callable[[T, Array], T], initial: T) -> T:
        """Fold this thread's share of the indices below `count`: those ≡ `lane` modulo `size`."""

        def fold_pass(carry: T, number: Index) -> T:
            index = self.lane + number * self.size
            return update_if(is_divisible or index < count, lambda x: step(x, index), carry)

        is_divisible = isinstance(count, int) and count % self.size == 0
        return fold_range((count + self.size - 1) // self.size, fold_pass, initial)

    def loop_owned(self, count: Index, body: Callable[[Array], None]) -> None:
        self.fold_owned(count, lambda _, index: body(index), None)

    def run_once(self, body: Callable[[], None]) -> None:
        run_if(self.lane == 0, body)

    def reduce(
        self, combine: Callable[[Array, Array], Array], identity: ArrayLike, *values: Array
    ) -> list[Array]:
        """Combine the threads' copies of each float, in order.

        Another barrier must come before the same call is reached again.
        """

        def combine_lane(totals: list[Array], lane: Position) -> list[Array]:
            return [
                combine(total, table[lane]) for total, table in zip(totals, tables, strict=True)
            ]

        tables = [Table((self.size,), np.float32) for _ in values]
        for table, value in zip(tables, values, strict=True):
            table[self.lane] = value
        self.barrier()
        return fold_vectors(self.size, combine_lane, [jnp.float32(identity) for _ in values])


class Flag:
    """A condition that any thread can set, and that then stays set."""

    def __init__(self) -> None:
        self.counts = Table((), np.int32)

    def set_if(self, condition: Array) -> None:
        run_if(condition, lambda: self.counts.add_atomically((), 1))

    def is_set(self) -> Array:
        return self.counts[()] != 0
