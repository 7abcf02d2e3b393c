"""Groups a sweep's cases by the compiled programs that run them."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax import rules
from qjax.agents.base import Agent
from qjax.agents.guard import unwrap_guard
from qjax.agents.planner import Planner
from qjax.backends import resuming
from qjax.backends.executor import AgentExecutor, Traits
from qjax.backends.xla.arrays import lanes
from qjax.backends.xla.backend import get_setup_batch_size
from qjax.backends.xla.executors import build_executor
from qjax.ir.digests import digest_graph, digest_tree
from qjax.model.mdp import MDP, Size
from qjax.sweeps import algorithms
from qjax.sweeps.agent_specs import AgentSettings, AgentSource, Offline, build_agent
from qjax.sweeps.axes import OPTION_AXES, Binding, Options
from qjax.sweeps.shared_formulas import add_shared_formulas
from qjax.sweeps.sweep_spec import UNREAD, Case, SweepSpec, get_stacking_key
from qjax.utils import schema


class CompilationKey(NamedTuple):
    """What runs must share to be set up together, apart from the shapes of their `RunSettings`.

    Attributes:
        source: that of the agent, or None for the paper's agents, whose `Variant` is traced.
        static_options: the name and value of each option that is static or neutral. The other
            options are traced.
        passes_data: whether the agent is given the offline counts.
        counts_visits: whether runs count their visits, which `record` may read.
        passes_floor: whether the agent's envelope has a floor, which only a guard or a user's
            code can read.
        algorithm: digests that make JAX trace a user's function again when its globals change.
    """

    source: AgentSource | None
    static_options: tuple[tuple[str, object], ...]
    passes_data: bool
    counts_visits: bool
    passes_floor: bool = False
    algorithm: str = ""

    def is_traced(self, option: str) -> bool:
        return all(name != option for name, _ in self.static_options)


class CompilationGroup(NamedTuple):
    """Cases whose runs share batches and compiled programs.

    Attributes:
        name: its key in a saved sweep's record of engines. It is the same in every sweep.
        case_indices: its cases, as indices of `SweepSpec.cases`.
        key: the static argument of its setup program.
        mdp: the first of its models, which all have the same size.
        algorithms: the digest of each agent, by index. It is empty for built-in agents in a sweep
            that is not saved.
        traits: those of its agents.
        is_anytime: whether its runs can be resumed to a larger episode count.
    """

    name: str
    case_indices: list[int]
    key: CompilationKey
    mdp: MDP
    algorithms: dict[int, str]
    traits: Traits
    is_anytime: bool

    @property
    def size(self) -> Size:
        return self.mdp.size

    @property
    def setup_batch_size(self) -> int:
        """The number of runs that are started in one call."""
        batch_size = get_setup_batch_size(self.size)
        if self.traits.plans or self.traits.is_fusible:
            return batch_size
        return min(batch_size, lanes.NARROW)  # the state of a user's agent may have any size

    def get_rows(self, spec: SweepSpec) -> np.ndarray:
        return spec.get_rows(np.array(self.case_indices)).ravel()


class AgentProperties(NamedTuple):
    traits: Traits
    is_anytime: bool


class AgentTrace(NamedTuple):
    inputs: set[str]  # the fields of `Offline`, and each "settings.NAME", that its formulas read
    digest: str  # of those formulas, without the fit


# By compilation key and model shapes.
_built_in_properties: dict[Hashable, AgentProperties] = {}


def build_groups(spec: SweepSpec, *, is_saved: bool) -> list[CompilationGroup]:
    """Partition the cases of `spec`. A sweep that `is_saved` needs the digest of every agent."""
    partition: dict[tuple[CompilationKey, Hashable], list[int]] = defaultdict(list)
    for case_index, case in enumerate(spec.cases):
        agent_index = None if spec.get_agent_spec(case).variant else case["agent"]
        logged_mdp = spec.get_log_source(case).logged_mdp
        shapes = get_stacking_key(
            (spec.get_model(case).padded, logged_mdp, spec.get_envelope(case))
        )
        partition[_build_key(spec, case), (agent_index, shapes)].append(case_index)
    return [
        _build_group(spec, key, case_indices, is_saved=is_saved)
        for (key, _), case_indices in partition.items()
    ]


def _get_setup_options(spec: SweepSpec, case: Case) -> Options:
    options = spec.get_options(case)
    if case["rule"] == UNREAD and spec.fits_envelopes:
        return {**options, "rule": rules.SHARP}  # saved sweeps name the group by it
    return options


def _build_key(spec: SweepSpec, case: Case) -> CompilationKey:
    agent_spec = spec.get_agent_spec(case)
    variant = agent_spec.variant
    options = _get_setup_options(spec, case)
    # Counts from another model need additional slots, so only agents that use them get them.
    has_other_model = spec.get_log_source(case).logged_mdp is not None
    ignores_data = variant is not None and not variant.pools_counts
    return CompilationKey(
        source=None if variant else agent_spec.source,
        static_options=tuple(
            (axis.name, options[axis.name])
            for axis in OPTION_AXES
            if axis.binding is Binding.STATIC or axis.is_neutral(options[axis.name])
        ),
        passes_data=not (has_other_model and ignores_data),
        counts_visits=bool(spec.record),
    )


def _build_group(
    spec: SweepSpec, key: CompilationKey, case_indices: list[int], *, is_saved: bool
) -> CompilationGroup:
    cases = list(spec.cases[case_indices])
    mdp = spec.get_model(cases[0]).padded
    agent_spec = spec.get_agent_spec(cases[0])
    options = _get_setup_options(spec, cases[0])
    is_built_in = agent_spec.is_built_in(options["rule"])
    name = schema.format_group_name(
        schema.PAPER_AGENTS_LABEL if agent_spec.variant else spec.get_agent_label(cases[0]),
        options["rule"].name,
        mdp.shape,
        stationary=options["stationary"],
        epochs=key.is_traced("replan"),
        private=key.is_traced("privacy"),
    )
    if is_built_in and not agent_spec.setting_dims:
        cache_key = (key, get_stacking_key(mdp))
        if cache_key not in _built_in_properties:
            _built_in_properties[cache_key] = _inspect_agent(spec, cases[:1])
        properties = _built_in_properties[cache_key]
    else:
        properties = _inspect_agent(spec, cases)
    digests = {}
    if is_saved or not is_built_in:
        case_by_agent = {int(case["agent"]): case for case in cases}
        digests = {
            agent_index: add_shared_formulas(_digest_algorithm(spec, case), properties.traits)
            for agent_index, case in case_by_agent.items()
        }
    return CompilationGroup(
        name=name,
        case_indices=case_indices,
        key=key._replace(
            passes_floor=properties.traits.has_guard or not isinstance(agent_spec.source, str),
            algorithm=" ".join(sorted(digests.values())),
        ),
        mdp=mdp,
        algorithms=digests,
        traits=properties.traits,
        is_anytime=properties.is_anytime,
    )


def _inspect_agent(spec: SweepSpec, cases: list[Case]) -> AgentProperties:
    """Validate the agent of a group under the settings of each case, and get its properties."""
    mdp = spec.get_model(cases[0]).padded
    source = spec.get_agent_spec(cases[0]).source
    options = spec.get_options(cases[0])
    replan = options["replan"]

    def build_case_executor(offline: Offline, agent_settings: AgentSettings) -> AgentExecutor:
        agent = build_agent(source, offline, agent_settings, stationary=options["stationary"])
        agent.check(mdp, spec.episodes)
        if replan and not isinstance(unwrap_guard(agent), Planner):
            raise ValueError(
                f"agent {spec.get_agent_label(cases[0])!r} does not plan on counts, which "
                f"replan={replan} needs; sweep it with replan=0"
            )
        return build_executor(agent, mdp.shape, mdp.random_rewards, replan or None)

    offline = _build_abstract_offline(spec, cases[0], dense_size=None)
    distinct_settings = {str(values): values for values in map(spec.get_agent_settings, cases)}
    for agent_settings in distinct_settings.values():
        # The settings are not traced, so an invalid one raises an error that names it.
        build = partial(build_case_executor, agent_settings=agent_settings)
        executor = jax.eval_shape(build, offline)
    return AgentProperties(executor.traits, is_anytime=not resuming.depends_on_total(mdp, executor))


def _build_abstract_offline(spec: SweepSpec, case: Case, *, dense_size: Size | None) -> Offline:
    return algorithms.build_abstract_offline(
        spec.get_model(case).padded,
        spec.get_rule(case),
        dense_size=dense_size,
        stationary=spec.get_value("stationary", case),
        has_data=spec.fits_envelopes,
    )


def _digest_algorithm(spec: SweepSpec, case: Case) -> str:
    """Digest the formulas of a case's agent and of its fit."""
    agent_spec = spec.get_agent_spec(case)
    rule = spec.get_rule(case)
    size = spec.get_model(case).original.size.to_dense()
    if agent_spec.is_built_in(rule):
        size = algorithms.BUILT_IN_SIZE

    def build_case_agent(offline: Offline) -> Agent:
        # A saved case stores the settings' values, so any traced scalar can represent them.
        placeholders = {
            name: jnp.asarray(offline.c1).astype(value.dtype)
            for name, value in spec.get_agent_settings(case).items()
        }
        return build_agent(agent_spec.source, offline, placeholders)

    offline = _build_abstract_offline(spec, case, dense_size=size)
    digest = algorithms.digest_agent(
        build_case_agent, offline, rule if spec.reads_fit(case) else None
    )
    for axis in OPTION_AXES:
        if axis.digest_formulas and not axis.is_neutral(spec.get_value(axis.name, case)):
            digest = digest_tree([digest, axis.digest_formulas()])
    return digest


def trace_case(spec: SweepSpec, case: Case) -> AgentTrace:
    """Trace a case's agent, to find which of its inputs its formulas read."""
    size = spec.get_model(case).original.size.to_dense()
    # Every leaf becomes a distinct object, so that `id` tells which ones the trace reads.
    make_distinct = partial(jax.tree.map, lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    offline = make_distinct(_build_abstract_offline(spec, case, dense_size=size))
    agent_settings = make_distinct(spec.get_agent_settings(case))
    source = spec.get_agent_spec(case).source
    build = partial(build_agent, source, stationary=spec.get_value("stationary", case))
    traced = algorithms.trace_agent(build, offline, agent_settings, rule=None)
    read_ids = set(map(id, traced.constants))
    inputs = offline._asdict() | {f"settings.{name}": leaf for name, leaf in agent_settings.items()}
    read_names = {
        name
        for name, tree in inputs.items()
        if not read_ids.isdisjoint(map(id, jax.tree.leaves(tree)))
    }
    return AgentTrace(inputs=read_names, digest=digest_graph(traced.graph, traced.constants))
