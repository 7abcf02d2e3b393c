"""Finds which runs of a sweep have the same log, and which the same envelope."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qjax.backends.xla.backend import get_log_batch_size, get_setup_batch_size
from qjax.sweeps.axes import FIT_AXES
from qjax.sweeps.compilation_groups import CompilationGroup
from qjax.sweeps.sweep_spec import UNREAD, Case, SweepSpec, get_stacking_key

LOG_DIMS = ("mdp", "logged_in", "behavior", "K")


class FitKey(NamedTuple):
    """The static argument of the program that fits envelopes."""

    static_options: tuple[tuple[str, object], ...]  # as in `CompilationKey`
    has_floor: bool = False
    algorithm: str = ""


@dataclass(frozen=True, kw_only=True)
class SharedTable:
    """The distinct logs, or envelopes, that one program computes for a sweep.

    Item i is that of case `sources[i // seed_count]`, at seed `i % seed_count`.

    Attributes:
        name: tells its blocks from those of the sweep's other tables.
        sources: one case index for each set of cases that share their items.
        source_by_case: for each case of the sweep, an index of `sources`, or `UNREAD`.
        width: the number of items in a block.
        fit_key: None for a table of logs.
        has_full_counts: whether any reader of a table of logs needs more than the split counts.
    """

    name: Hashable
    sources: np.ndarray
    source_by_case: np.ndarray
    width: int
    fit_key: FitKey | None = None
    has_full_counts: bool = True

    def find_items(self, spec: SweepSpec, rows: np.ndarray) -> np.ndarray:
        """Find the item of each run. It is negative for a run that has none."""
        case_indices, seed_indices = np.divmod(rows, spec.seed_count)
        return self.source_by_case[case_indices] * spec.seed_count + seed_indices

    def get_block_rows(self, spec: SweepSpec, block_index: int) -> np.ndarray:
        """Return a run for each item of a block. The last block may have fewer than `width`."""
        first = block_index * self.width
        items = np.arange(first, min(first + self.width, len(self.sources) * spec.seed_count))
        source_indices, seed_indices = np.divmod(items, spec.seed_count)
        return self.sources[source_indices] * spec.seed_count + seed_indices


class SharedTables(NamedTuple):
    """The table of each case that has a log, and of each that reads an envelope, by case index."""

    logs: dict[int, SharedTable]
    envelopes: dict[int, SharedTable]


def find_shared_tables(spec: SweepSpec, groups: list[CompilationGroup]) -> SharedTables:
    """Find the distinct logs and envelopes that the runs of `groups` read."""
    log_readers: dict[Hashable, list[int]] = defaultdict(list)
    envelope_readers: dict[tuple[Hashable, FitKey], list[CompilationGroup]] = defaultdict(list)
    fit_names = [axis.name for axis in FIT_AXES]
    for group in groups if spec.fits_envelopes else ():
        shapes = get_stacking_key(spec.get_logged_mdp(spec.cases[group.case_indices[0]]))
        log_readers[shapes] += [k for k in group.case_indices if spec.cases[k]["K"] != UNREAD]
        options = tuple(item for item in group.key.static_options if item[0] in fit_names)
        if case_indices := [k for k in group.case_indices if spec.reads_fit(spec.cases[k])]:
            readers = group._replace(case_indices=case_indices)
            envelope_readers[shapes, FitKey(options)].append(readers)
    envelope_tables: dict[int, SharedTable] = {}
    for (_, fit_key), reader_groups in envelope_readers.items():
        case_indices = [index for group in reader_groups for index in group.case_indices]
        fit_key = fit_key._replace(
            has_floor=any(group.key.passes_floor for group in reader_groups),
            algorithm=" ".join(sorted({group.key.algorithm for group in reader_groups})).strip(),
        )
        envelope_tables |= dict.fromkeys(case_indices, _build_table(spec, case_indices, fit_key))

    def reads_full_counts(case_index: int) -> bool:
        case = spec.cases[case_index]
        if spec.get_agent_spec(case).may_read_data:
            return True
        fit_key = envelope_tables[case_index].fit_key
        assert fit_key is not None
        return fit_key.has_floor or not _fits_split_counts(spec, case)

    log_tables: dict[int, SharedTable] = {}
    for case_indices in filter(None, log_readers.values()):
        table = _build_table(spec, case_indices, fit_key=None)
        table = replace(table, has_full_counts=any(map(reads_full_counts, case_indices)))
        log_tables |= dict.fromkeys(case_indices, table)
    return SharedTables(logs=log_tables, envelopes=envelope_tables)


def _fits_split_counts(spec: SweepSpec, case: Case) -> bool:
    """Return whether the bounds of a case's envelope are fitted to the split counts alone."""
    options = spec.get_options(case)
    is_split = options["rule"].splits and options["split"] and not options["stationary"]
    return is_split and not spec.get_logged_mdp(case).random_rewards


def _build_table(spec: SweepSpec, case_indices: list[int], fit_key: FitKey | None) -> SharedTable:
    cases = spec.cases[case_indices]
    dims = list(LOG_DIMS)
    if fit_key is not None:
        dims += [axis.name for axis in FIT_AXES if axis.name not in dict(fit_key.static_options)]
    coordinates = np.stack([cases[dim] for dim in dims], 1)
    _, firsts, inverse = np.unique(coordinates, axis=0, return_index=True, return_inverse=True)
    source_by_case = np.full(len(spec.cases), UNREAD)
    source_by_case[case_indices] = inverse
    mdp = spec.get_logged_mdp(cases[0])
    return SharedTable(
        name=("logs" if fit_key is None else "envelopes", case_indices[0]),
        sources=np.array(case_indices)[firsts],
        source_by_case=source_by_case,
        width=get_log_batch_size(mdp) if fit_key is None else get_setup_batch_size(mdp.size),
        fit_key=fit_key,
    )
