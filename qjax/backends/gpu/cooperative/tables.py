"""Gives the arrays of a batch to the kernel as tables, in pytrees of the same structure."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

from qjax.backends.gpu.simt.language import Table


class Allocator:
    def __init__(self) -> None:
        self.contents: dict[Table, Array] = {}

    def allocate(self, tree: Any, *, is_common: bool = False, is_cold: bool = False) -> Any:
        """Replace each array, whose last axis holds the runs, with a `Table`."""

        def allocate_table(array: Array) -> Table:
            table = Table(array.shape[:-1], array.dtype, is_common=is_common, is_cold=is_cold)
            self.contents[table] = array
            return table

        return jax.tree.map(allocate_table, tree)


def _map_tables(function: Callable[..., object], tree: Any, *others: Any) -> Any:
    return jax.tree.map(function, tree, *others, is_leaf=lambda node: isinstance(node, Table))


def read_arrays(tree: Any, contents: Mapping[Table, Array]) -> Any:
    """Invert `Allocator.allocate`."""
    return _map_tables(contents.__getitem__, tree)


def load_scalars(tree: Any) -> Any:
    """Replace each table of one number with its value, of which every thread then has a copy."""
    return _map_tables(lambda table: table if table.shape else table[()], tree)


def store_scalars(tree: Any, values: Any) -> None:
    """Invert `load_scalars`."""
    _map_tables(lambda table, value: table.shape or table.__setitem__((), value), tree, values)
