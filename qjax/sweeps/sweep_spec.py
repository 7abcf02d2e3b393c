"""What a sweep requests, and the distinct runs that this takes."""

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.backends.recording import Record
from qjax.backends.xla.compiling import jit_with_options
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.model.mdp import MDP
from qjax.offline.envelope import Envelope
from qjax.rules.base import Rule
from qjax.sweeps.agent_specs import AgentSpec
from qjax.sweeps.axes import AXES, OPTION_AXES, Options, ValuesByAxis

# A structured scalar that holds an index for each dim. Its "seed" is 0.
Case = np.void
UNREAD = -1  # a case's index along an axis that its agent does not read


class LogSource(NamedTuple):
    """Where a run's offline data comes from."""

    logged_mdp: MDP | None = None  # None for the run's MDP
    behavior: np.ndarray | None = None  # `[H, S, A]`, or None for the uniform policy


class Model(NamedTuple):
    """One MDP of the sweep, with the sources of its offline data."""

    original: MDP
    padded: MDP  # its rows have as many slots as those of the other MDPs of its shape
    logged_mdps: list[MDP | None]  # by index of `logged_in`
    behaviors: list[list[np.ndarray | None]]  # by index of `logged_in`, then of `behavior`


class Grid(NamedTuple):
    """The cells of a sweep without seeds. Those that differ only in unread axes share a case."""

    cases: np.ndarray  # `[case]`, of `Case`
    case_indices: np.ndarray  # one for each cell


def get_stacking_key(tree: object) -> Hashable:
    """Return the structure and the shapes, which pytrees must share to be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))


@dataclass(frozen=True, kw_only=True)
class SweepSpec:
    """The validated arguments of `sweep`. Run r is case r // seed_count, at seed r % seed_count.

    Attributes:
        axes: the values of each dim by label, in the order of the result's dims. It has either
            "K" or "envelope", and the dims of `settings=`.
        models: one for each value of "mdp".
        checkpoint_episodes: the requested checkpoints, `[checkpoint]`.
        start, c1, c2, record: as in `sweep`.
    """

    axes: ValuesByAxis
    models: list[Model]
    checkpoint_episodes: np.ndarray
    start: str
    c1: float
    c2: float
    record: Record | None

    @property
    def episodes(self) -> int:
        return int(self.checkpoint_episodes[-1])

    @property
    def seed_count(self) -> int:
        return len(self.axes["seed"])

    @property
    def cell_count(self) -> int:
        return math.prod(map(len, self.axes.values()))

    @property
    def run_count(self) -> int:
        return len(self.cases) * self.seed_count

    @property
    def fits_envelopes(self) -> bool:
        """Whether each run draws offline data and fits its envelope, without `envelope=`."""
        return "K" in self.axes

    @cached_property
    def values(self) -> Mapping[str, list[Any]]:
        """The values of each dim but "seed", by index."""
        return {dim: list(values.values()) for dim, values in self.axes.items() if dim != "seed"}

    @cached_property
    def seeds(self) -> np.ndarray:
        return np.fromiter(self.axes["seed"], int, self.seed_count)

    @cached_property
    def grid(self) -> Grid:
        dims = list(self.axes)
        lengths = [len(self.axes[dim]) for dim in dims if dim != "seed"]
        cells = np.array([(*cell, 0) for cell in itertools.product(*map(range, lengths))], np.int32)
        is_read = np.array(
            [[_is_read(dim, agent_spec) for dim in dims] for agent_spec in self.values["agent"]]
        )
        cells = np.where(is_read[cells[:, dims.index("agent")]], cells, np.int32(UNREAD))
        cases, case_indices = np.unique(cells, axis=0, return_inverse=True)
        return Grid(
            cases=cases.view([(dim, np.int32) for dim in dims])[:, 0],
            case_indices=case_indices.reshape(lengths),
        )

    @property
    def cases(self) -> np.ndarray:
        return self.grid.cases

    @cached_property
    def environments(self) -> list[EnvironmentTables]:
        """The tables of each model, in host memory."""
        build_tables = jit_with_options(EnvironmentTables.from_mdp, "uses_epochs", is_hot=False)
        uses_epochs = any(self.values["replan"])
        return jax.device_get(
            [build_tables(jax.device_get(model.padded), uses_epochs) for model in self.models]
        )

    def get_value(self, dim: str, case: Case) -> Any:
        """Return a case's value. Along an unread axis that is the neutral value, or the first."""
        index = case[dim]
        if index == UNREAD and dim in AXES and AXES[dim].has_neutral:
            return AXES[dim].neutral
        return self.values[dim][max(index, 0)]

    def get_options(self, case: Case) -> Options:
        """Return a case's value of each option. One that has no effect on it is neutral."""
        options = {axis.name: self.get_value(axis.name, case) for axis in OPTION_AXES}
        for axis in OPTION_AXES:
            if axis.has_effect and not axis.has_effect(options):
                options[axis.name] = axis.neutral
        return options

    def get_model(self, case: Case) -> Model:
        return self.models[case["mdp"]]

    def get_agent_spec(self, case: Case) -> AgentSpec:
        return self.get_value("agent", case)

    def get_agent_label(self, case: Case) -> str:
        return str(list(self.axes["agent"])[case["agent"]])

    def get_agent_settings(self, case: Case) -> dict[str, np.ndarray]:
        """Return a case's values from `settings=`, as scalars of JAX's default dtypes."""
        setting_dims = self.get_agent_spec(case).setting_dims
        values = {name: self.get_value(dim, case) for name, dim in setting_dims.items()}
        return {
            name: np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))
            for name, value in values.items()
        }

    def get_rule(self, case: Case) -> Rule:
        return self.get_value("rule", case)

    def get_envelope(self, case: Case) -> Envelope | None:
        """Return a case's value of `envelope=`, or None if it fits its envelope."""
        return None if self.fits_envelopes else self.get_value("envelope", case)

    def get_log_source(self, case: Case) -> LogSource:
        logged_index = case["logged_in"]
        if logged_index == UNREAD:
            return LogSource()
        model = self.get_model(case)
        return LogSource(
            logged_mdp=model.logged_mdps[logged_index],
            behavior=model.behaviors[logged_index][case["behavior"]],
        )

    def get_logged_mdp(self, case: Case) -> MDP:
        """Return the model that a case's logs are drawn from."""
        return self.get_log_source(case).logged_mdp or self.get_model(case).padded

    def reads_fit(self, case: Case) -> bool:
        """Return whether a case's agent takes an envelope that is fitted to its log."""
        return self.fits_envelopes and "envelope" in self.get_agent_spec(case).parameters

    def get_rows(self, case_indices: np.ndarray) -> np.ndarray:
        """Return the row of each run of these cases, with a last axis for the seeds."""
        return case_indices[..., None] * self.seed_count + np.arange(self.seed_count)

    def list_case_indices(self, rows: np.ndarray) -> list[int]:
        """List the distinct cases of these runs, in increasing order."""
        first, last = int(rows.min()) // self.seed_count, int(rows.max()) // self.seed_count
        return [first] if first == last else np.unique(rows // self.seed_count).tolist()

    def get_padded_seeds(self, rows: np.ndarray, width: int) -> np.ndarray:
        """Return the seeds of these runs as int32, repeated to fill `width` lanes."""
        return self.get_seeds(rows).astype(np.int32)[np.arange(width) % len(rows)]

    def get_seeds(self, rows: np.ndarray) -> np.ndarray:
        return self.seeds[rows % self.seed_count]


def _is_read(dim: str, agent_spec: AgentSpec) -> bool:
    if dim in AXES:
        return AXES[dim].is_read_by(agent_spec)
    return dim in agent_spec.setting_dims.values()
