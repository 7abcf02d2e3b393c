"""Draws a sweep's logs and fits their envelopes, once for all the runs that share each.

They are computed in blocks, whose width is fixed by the MDP's shape. Programs for other widths
could round differently, and a run would then depend on which others share its sweep.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.backends.batch_layout import estimate_run_bytes
from qjax.backends.xla.collecting import LogCounts, build_dataset, draw_counts
from qjax.backends.xla.compiling import jit_with_options
from qjax.model.mdp import MDP
from qjax.offline.dataset import RewardMoments
from qjax.offline.fitting import compute_envelope
from qjax.sweeps.axes import FIT_AXES, Options
from qjax.sweeps.bound_program import BoundProgram
from qjax.sweeps.cache import CACHE_BYTES, ArrayCache
from qjax.sweeps.compilation_groups import CompilationGroup
from qjax.sweeps.run_arrays import concatenate_lanes, map_over_runs, stack_trees
from qjax.sweeps.seeds import derive_keys, derive_roots
from qjax.sweeps.shared_tables import FitKey, SharedTable, SharedTables
from qjax.sweeps.sweep_spec import UNREAD, Case, SweepSpec, get_stacking_key

MAX_COPIED_TRANSITIONS = 2**20  # the tables of a larger model are not worth their memory twice

EnvelopeTables = dict[str, Any]  # as in `Envelope.tables`


class _LogSettings(NamedTuple):
    mdp: MDP  # that the log is drawn from
    K: ArrayLike
    behavior: ArrayLike
    has_full_counts: ArrayLike


class _FitSettings(NamedTuple):
    mdp: MDP  # that the log is drawn from
    traced_options: Options


@dataclass(frozen=True, kw_only=True)
class OfflinePhase:
    """Gives runs their logs and envelopes, as arrays on the host with a last axis of runs.

    Attributes:
        spec: that of the sweep.
        tables: say which runs share what.
        cache: holds the most recent blocks.
    """

    spec: SweepSpec
    tables: SharedTables
    cache: ArrayCache = field(default_factory=ArrayCache)

    def get_logs(self, rows: np.ndarray, width: int) -> LogCounts:
        """Return `width` logs: those of `rows`, which are in one group, and then zeros."""
        logs = self._gather(self.tables.logs, rows, width, self._draw_block)
        return logs or self.get_zeros(allocate_counts, rows, width)

    def get_envelopes(self, rows: np.ndarray, width: int) -> EnvelopeTables:
        """Return `width` envelopes like `get_logs`. A run that reads none has zeros."""
        tables = self._gather(self.tables.envelopes, rows, width, self._fit_block)
        return tables or self.get_zeros(allocate_envelope, rows, width)

    def get_zeros[T](self, allocate: Callable[[MDP, int], T], rows: np.ndarray, width: int) -> T:
        """Call `allocate_counts` or `allocate_envelope` for the model of these runs' logs."""
        case_index = int(rows[0]) // self.spec.seed_count
        mdp = self.spec.get_logged_mdp(self.spec.cases[case_index])
        key = allocate, get_stacking_key(mdp), width
        return self._cache_if_small(key, partial(allocate, mdp, width), width)

    def compile_fit(self, group: CompilationGroup) -> None:
        """Compile the program that fits the envelopes of a group, if it reads any."""
        if table := next(filter(None, map(self.tables.envelopes.get, group.case_indices)), None):
            rows = table.get_block_rows(self.spec, 0)
            self._bind_fit(
                table, rows, self.get_zeros(allocate_counts, rows, table.width)
            ).compile()

    def get_cache_order(self, row: int, group: CompilationGroup) -> tuple[int, int]:
        """Return a sort key for runs, so that a block is cached until all its readers have run."""
        table = self.tables.logs.get(row // self.spec.seed_count)
        if table is None:
            return UNREAD, 0
        # A run needs more memory than its log and several envelopes.
        item_count = max(1, CACHE_BYTES // estimate_run_bytes(group.size, group.traits))
        return table.sources[0], int(table.find_items(self.spec, np.array(row))) // item_count

    def stack_settings[T](
        self, build_settings: Callable[[Case], T], rows: np.ndarray, width: int, name: Hashable
    ) -> T:
        """Stack the settings of runs on a last axis, and repeat them to fill `width` lanes."""
        case_indices = self.spec.list_case_indices(rows)

        def stack_cases() -> T:
            by_case = list(map(build_settings, self.spec.cases[case_indices]))
            indices = np.searchsorted(case_indices, rows // self.spec.seed_count)
            return stack_trees(by_case, np.resize(indices, width))

        if len(case_indices) > 1:
            return stack_cases()
        return self._cache_if_small((name, case_indices[0], width), stack_cases, width)

    def _cache_if_small[T](self, key: Hashable, build: Callable[[], T], width: int) -> T:
        """Keep an argument of many calls as JAX's own arrays, which are faster to pass."""
        if width == 1 and self._max_transition_count > MAX_COPIED_TRANSITIONS:
            return build()
        return self.cache.get_or_compute(key, lambda: jax.device_put(build()))

    @cached_property
    def _max_transition_count(self) -> int:
        return max(model.padded.size.transitions() for model in self.spec.models)

    def _gather[T](
        self,
        tables: dict[int, SharedTable],
        rows: np.ndarray,
        width: int,
        compute_block: Callable[[SharedTable, np.ndarray], T],
    ) -> T | None:
        """Gather the items of `rows` from their blocks. Return None if no run has one."""
        spec = self.spec
        table = next((tables[k] for k in spec.list_case_indices(rows) if k in tables), None)
        if table is None:
            return None

        def get_block(index: int) -> T:
            def compute() -> T:
                return compute_block(table, table.get_block_rows(spec, index))

            return self.cache.get_or_compute((table.name, index), compute)

        if width == table.width == 1:
            return get_block(int(table.find_items(spec, rows[0])))
        items = np.full(width, UNREAD)
        items[: len(rows)] = table.find_items(spec, rows)
        first_block = max(0, int(items[0]) // table.width)
        if np.array_equal(items, first_block * table.width + np.arange(table.width)):
            return get_block(first_block)
        block_indices, lanes = np.divmod(items.clip(min=UNREAD), table.width)
        blocks = {index: get_block(index) for index in set(block_indices.tolist()) - {UNREAD}}
        return concatenate_lanes(blocks, block_indices, lanes)

    def _draw_block(self, table: SharedTable, rows: np.ndarray) -> LogCounts:
        spec = self.spec

        def build_settings(case: Case) -> _LogSettings:
            mdp = spec.get_model(case).padded
            behavior = spec.get_log_source(case).behavior
            if behavior is None:
                # Weights need not sum to 1, and weights of 1 add no rounding to the probabilities.
                mask = 1 if mdp.mask is None else np.asarray(mdp.mask)
                behavior = np.full(mdp.shape, mask, np.float32)
            K = np.int32(spec.get_value("K", case))
            return _LogSettings(
                mdp=spec.get_logged_mdp(case),
                K=K,
                behavior=behavior,
                has_full_counts=np.bool_(table.has_full_counts),
            )

        settings = self.stack_settings(build_settings, rows, table.width, "log settings")
        if len(rows) < table.width:  # an empty log is drawn fastest
            is_padding = np.arange(table.width) >= len(rows)
            settings = settings._replace(K=np.where(is_padding, np.int32(0), settings.K))
        seeds = spec.get_padded_seeds(rows, table.width)
        return jit_with_options(_draw_logs, is_hot=False)(derive_roots(seeds).offline, settings)

    def _fit_block(self, table: SharedTable, rows: np.ndarray) -> EnvelopeTables:
        return self._bind_fit(table, rows, self.get_logs(rows, table.width))()

    def _bind_fit(self, table: SharedTable, rows: np.ndarray, logs: LogCounts) -> BoundProgram:
        spec = self.spec
        assert table.fit_key is not None
        static_names = dict(table.fit_key.static_options)

        def build_settings(case: Case) -> _FitSettings:
            names = [axis.name for axis in FIT_AXES if axis.name not in static_names]
            options = {name: np.float32(spec.get_value(name, case)) for name in names}
            return _FitSettings(mdp=spec.get_logged_mdp(case), traced_options=options)

        settings = self.stack_settings(build_settings, rows, table.width, "fit settings")
        seeds = spec.get_padded_seeds(rows, table.width)
        fit = jit_with_options(_fit_envelopes, "key", is_hot=False)
        return BoundProgram(fit, seeds, settings, logs, key=table.fit_key)


def _allocate_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> Any:
    return np.zeros(shape, dtype)


def allocate_counts(mdp: MDP, width: int) -> LogCounts:
    """Allocate `width` empty logs of `mdp`."""
    shape = (mdp.horizon, *mdp.probabilities.shape[1:], width)
    moments = None
    if mdp.random_rewards:
        sums, squares = _allocate_zeros(shape), _allocate_zeros((*mdp.shape, width))
        moments = RewardMoments(sums, squares, sums_compensation=sums, squares_compensation=squares)
    counts = _allocate_zeros(shape, np.int32)
    return LogCounts(full_counts=counts, split=counts, moments=moments)


def allocate_envelope(mdp: MDP, width: int) -> EnvelopeTables:
    """Allocate the tables of `width` envelopes of `mdp`."""
    horizon, state_count, _ = mdp.shape
    v = _allocate_zeros((horizon + 1, state_count, width))
    q = _allocate_zeros((*mdp.shape, width))
    return {"upper": v, "lower": v, "q_upper": q, "q_lower": q, "floor": v}


def _draw_logs(roots: Array, settings: _LogSettings) -> LogCounts:
    def draw_from_roots(roots: Array, settings: _LogSettings) -> LogCounts:
        mdp, K, behavior, has_full_counts = jax.tree.map(jnp.asarray, settings)
        return draw_counts(roots, mdp, K, behavior, has_full_counts=has_full_counts)

    if roots.shape[-1] == 1:
        return map_over_runs(draw_from_roots, roots, settings)
    return draw_from_roots(roots, settings)


def _fit_envelopes(
    seeds: Array, settings: _FitSettings, logs: LogCounts, key: FitKey
) -> EnvelopeTables:
    def fit_one_envelope(seed: Array, settings: _FitSettings, counts: LogCounts) -> EnvelopeTables:
        options: Options = {**dict(key.static_options), **settings.traced_options}
        data = build_dataset(settings.mdp, counts)
        envelope = compute_envelope(data, key=derive_keys(seed).privacy_noise, **options)
        return select_tables(envelope.tables, has_floor=key.has_floor)

    return map_over_runs(fit_one_envelope, seeds, settings, logs)


def select_tables(tables: EnvelopeTables, *, has_floor: bool) -> EnvelopeTables:
    return {name: table for name, table in tables.items() if has_floor or name != "floor"}
