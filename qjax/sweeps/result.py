"""The labelled result of a sweep."""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
import xarray as xr

import qjax
from qjax.model.mdp import build_uniform_policy
from qjax.online import checkpoints
from qjax.sweeps.axes import AXES, FIT_AXES, Binding, Options
from qjax.sweeps.stored_models import PAIR_DIMS, Variable, convert_to_variables
from qjax.sweeps.sweep_spec import Model, SweepSpec
from qjax.utils import files

FORMAT_VERSION = 3
# The dims, variables and attributes of a result, which the dim of an agent's setting must avoid.
RESERVED_NAMES = frozenset(
    {"episode", "stage", "state", "action", "next_state", "slot", "entry", "bound", "value_stage"}
    | {"regret", "transitions", "successors", "pairs", "rewards", "initial", "reward_range"}
    | {"allowed", "value_range", "upper", "lower"}
    | {"start", "episodes", "engine", "devices", "c1", "c2"}
)
# Dims that keep their names when the variables of models with different shapes are numbered.
SHARED_DIMS = ("logged_in", "behavior", "bound")


def get_provenance() -> dict[str, int | str]:
    return {
        "format_version": FORMAT_VERSION,
        "qjax_version": qjax.__version__,
        "jax_version": jax.__version__,
    }


def build_input_dataset(spec: SweepSpec) -> xr.Dataset:
    """Build the part of the result that holds the sweep's inputs, except for its checkpoints."""
    variables = _stack_along("mdp", [_build_model_variables(spec, model) for model in spec.models])
    variables |= _build_envelope_variables(spec)
    if clashes := set(variables) & set(spec.axes) - {"behavior"}:
        raise ValueError(f"the result has a {min(clashes)!r} already; rename that setting")
    labels = {dim: np.array(list(spec.axes[dim])) for dim in spec.values} | {"seed": spec.seeds}
    reported_dims = _list_reported_dims(spec)
    scalar_dims = [
        dim
        for dim in spec.axes
        if dim not in reported_dims and (dim not in AXES or AXES[dim].binding is not Binding.CUSTOM)
    ]
    random_rewards = [int(model.original.random_rewards) for model in spec.models]
    attributes = {
        **get_provenance(),
        **{dim: _convert_to_attribute(labels[dim].item()) for dim in scalar_dims},
        "start": spec.start,
        "random_rewards": np.squeeze(random_rewards)[()],
        "c1": spec.c1,
        "c2": spec.c2,
    }
    return xr.Dataset(
        {name: tuple(variable) for name, variable in variables.items()},
        coords={dim: labels[dim] for dim in reported_dims},
        attrs=attributes,
    )


def validate_metric_names(
    inputs: xr.Dataset, metric_dtypes: Mapping[str, np.dtype], *, is_saved: bool
) -> None:
    """Raise ValueError if the metrics could not be added to `inputs`, or saved with them."""
    if clashes := set(metric_dtypes) & {*inputs.variables, *inputs.dims, "episode"}:
        raise ValueError(
            f"record returns {min(clashes)!r}, which the result has already; rename it"
        )
    if is_saved:
        scalars = {name: np.zeros((), dtype.base) for name, dtype in metric_dtypes.items()}
        files.require_netcdf(xr.Dataset(scalars, inputs.coords, inputs.attrs))


def build_result(
    spec: SweepSpec,
    inputs: xr.Dataset,
    metrics: Mapping[str, np.ndarray],
    *,
    checkpoint_episodes: np.ndarray,
    engines: Sequence[str],
    devices: Collection[str],
) -> xr.Dataset:
    """Label the metrics, and add them to the inputs.

    Args:
        spec: that of the sweep.
        inputs: from `build_input_dataset`.
        metrics: each `[run, checkpoint, ...]`.
        checkpoint_episodes: the simulated checkpoints. If they include all those of `spec`, only
            those are reported.
        engines: the names of the back ends that ran the runs.
        devices: the names of the devices that ran a task in this call.

    Returns:
        The result of `sweep`.
    """
    dims = _list_reported_dims(spec)
    rows = spec.get_rows(spec.grid.case_indices).reshape([len(spec.axes[dim]) for dim in dims])
    variables = {}
    for name, table in metrics.items():
        record_dims = [f"{name}_axis_{index}" for index in range(table.ndim - 2)]
        variables[name] = ((*dims, "episode", *record_dims), table[rows])
    result = inputs.assign({**variables, "episode": checkpoint_episodes})
    reported = checkpoints.find_reported_indices(checkpoint_episodes, spec.checkpoint_episodes)
    if len(reported) < len(checkpoint_episodes):
        result = result.isel(episode=reported)
    return result.assign_attrs(
        episodes=spec.episodes,
        engine=", ".join(engines),
        devices=", ".join(sorted(devices)) or "none: all runs were saved",
    )


def restore_fit_options(result: xr.Dataset) -> Options:
    """Return the keyword arguments of `fit_envelope` for a result that has one value of each."""
    return {
        axis.name: axis.parse_label(np.asarray(getattr(result, axis.name)).item())
        for axis in FIT_AXES
        if hasattr(result, axis.name)  # a result of an earlier version lacks later axes
    }


def _convert_to_attribute(label: object) -> object:
    return int(label) if isinstance(label, bool) else label  # netCDF has no booleans


def _list_reported_dims(spec: SweepSpec) -> list[str]:
    return [
        dim
        for dim, values in spec.axes.items()
        if len(values) > 1 or (dim in AXES and AXES[dim].is_always_reported)
    ]


def _build_envelope_variables(spec: SweepSpec) -> dict[str, Variable]:
    """Stack the tables of `envelope=`. One that an envelope lacks, such as its floor, is NaN."""
    envelope_tables = [envelope.tables for envelope in spec.values.get("envelope", ())]
    variables = {}
    for name in max(envelope_tables, key=len, default=()):
        dims = PAIR_DIMS if name.startswith("q_") else ("value_stage", "state")
        values = [tables.get(name, np.nan * tables["lower"]) for tables in envelope_tables]
        variables[name] = Variable(("envelope", *dims), np.array(values))
    return variables


def _build_model_variables(spec: SweepSpec, model: Model) -> dict[str, Variable]:
    variables = convert_to_variables(model.padded)
    if any(model.logged_mdps):
        logged = [
            convert_to_variables(logged_mdp or model.original, prefix="logged_")
            for logged_mdp in model.logged_mdps
        ]
        variables |= _stack_along("logged_in", logged)
    if any(policy is not None for policies in model.behaviors for policy in policies):
        name = "behavior" if len(spec.axes["behavior"]) == 1 else "behavior_policy"
        uniform = np.asarray(build_uniform_policy(model.original))
        by_logged_mdp = []
        for policies in model.behaviors:
            tables = [uniform if policy is None else policy for policy in policies]
            parts = [{name: Variable(PAIR_DIMS, table)} for table in tables]
            by_logged_mdp.append(_stack_along("behavior", parts))
        variables |= _stack_along("logged_in", by_logged_mdp)
    return variables


def _stack_along(dim: str, parts: Sequence[dict[str, Variable]]) -> dict[str, Variable]:
    """Stack the variables of `parts` along a new dim, or number them if their shapes differ."""
    if len(parts) == 1:
        return parts[0]
    signatures = [
        {name: (variable.dims, np.shape(variable.values)) for name, variable in part.items()}
        for part in parts
    ]
    if all(signature == signatures[0] for signature in signatures):
        return {
            name: Variable((dim, *variable.dims), np.stack([part[name].values for part in parts]))
            for name, variable in parts[0].items()
        }
    numbered = {}
    for index, part in enumerate(parts):
        for name, variable in part.items():
            dims = tuple(
                other if other in SHARED_DIMS else f"{other}_{dim}_{index}"
                for other in variable.dims
            )
            numbered[f"{name}_{index}"] = variable._replace(dims=dims)
    return numbered
