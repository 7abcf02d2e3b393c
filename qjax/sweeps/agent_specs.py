"""The agents of a sweep: how each is built for a run, and which parameters it takes."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax import Array

from qjax import agents, rules
from qjax.agents.base import Agent
from qjax.agents.bonus import BonusAgent
from qjax.agents.guard import GuardedAgent, unwrap_guard
from qjax.agents.planner import Planner
from qjax.agents.prior import Prior, Variant
from qjax.agents.registry import BUILT_IN_AGENTS
from qjax.agents.shaping import VARIANTS, ShapingAgent
from qjax.offline.dataset import Dataset
from qjax.offline.envelope import Envelope
from qjax.sweeps.axis_parsing import Label, convert_to_list
from qjax.utils import checks

VAR_KEYWORD = "**"  # in a list of parameter names, it means that any name is accepted
# The inputs of a traced backup that come from an envelope.
ENVELOPE_INPUTS = ("upper", "lower", "q_upper", "q_lower")
# The parameters of a built-in agent that `bonus_scale` multiplies.
SCALED_PARAMETERS = ("scale", "c1", "c2")


class Offline(NamedTuple):
    """What a sweep passes to a function that builds an agent. The values are traced.

    Attributes:
        data: this run's offline data, or None if the sweep was given envelopes.
        envelope: fitted to `data`, with the sweep's rule and δ.
        delta: the sweep's δ for this run.
        bonus_scale: the sweep's `bonus_scale` for this run.
        c1: the sweep's `c1`.
        c2: the sweep's `c2`.
    """

    data: Dataset | None
    envelope: Envelope
    delta: float | Array
    bonus_scale: float | Array
    c1: float | Array
    c2: float | Array


Builder = Callable[..., Agent]
AgentSource = str | Agent | Builder
AgentSettings = Mapping[str, Any]  # one run's values from `settings=`


class AgentSpec(NamedTuple):
    """One agent of a sweep.

    Attributes:
        source: a built-in agent's name, an agent, or a function that builds one from an `Offline`.
        parameters: the builder's parameters. `Axis.parameters` maps them to the axes it reads.
        setting_dims: the dim of each of its entries in `settings=`.
    """

    source: AgentSource
    parameters: frozenset[str]
    setting_dims: Mapping[str, str]

    @property
    def variant(self) -> Variant | None:
        """Its flags in the program that the paper's agents share, if it uses that program."""
        if isinstance(self.source, str) and not self.setting_dims:
            return VARIANTS.get(self.source)
        return None

    @property
    def may_read_data(self) -> bool:
        """Whether it can use the offline counts, as any user's builder can."""
        return "data" in self.parameters or not isinstance(self.source, str | Agent)

    def is_built_in(self, rule: rules.Rule) -> bool:
        return isinstance(self.source, str) and rule.name in rules.BUILT_IN_RULES


def build_agent(
    source: AgentSource | Variant,
    offline: Offline,
    agent_settings: AgentSettings,
    *,
    stationary: bool = False,
) -> Agent:
    """Build one run's agent.

    Args:
        source: as in `AgentSpec`, or the traced flags of one of the paper's agents.
        offline: the run's data, envelope and constants.
        agent_settings: keyword arguments for the builder, or fields of the agent.
        stationary: whether an agent that plans on counts shares them across stages.

    Returns:
        An agent for `build_executor`.
    """
    agent: Agent
    if isinstance(source, Variant):
        agent = _build_shaping_agent(source, offline)
    elif isinstance(source, str):
        agent = _build_named_agent(source, offline, agent_settings)
    elif isinstance(source, Agent):
        agent = _apply_settings(source, agent_settings)
    else:
        agent = _call_builder(source, offline, agent_settings)
    return _make_stationary(agent) if stationary else agent


def _build_shaping_agent(variant: Variant, offline: Offline) -> Agent:
    return ShapingAgent(
        prior=Prior(envelope=offline.envelope, data=offline.data, variant=variant),
        delta=offline.delta,
        c1=offline.bonus_scale * offline.c1,
        c2=offline.bonus_scale * offline.c2,
        rule=rules.resolve_rule(offline.envelope.rule),
    )


def _build_named_agent(name: str, offline: Offline, agent_settings: AgentSettings) -> Agent:
    arguments = {**offline._asdict(), "rule": offline.envelope.rule, "scale": 1.0, **agent_settings}
    for parameter in SCALED_PARAMETERS:
        arguments[parameter] = offline.bonus_scale * arguments[parameter]
    parameters = [parameter for parameter in list_setting_names(name) if parameter in arguments]
    return BUILT_IN_AGENTS[name].build(
        **{parameter: arguments[parameter] for parameter in parameters}
    )


def _call_builder(builder: Builder, offline: Offline, agent_settings: AgentSettings) -> Agent:
    agent = builder(offline, **agent_settings)
    if not isinstance(agent, Agent):
        raise TypeError(f"{builder} must return a qjax.agents.Agent, got {type(agent).__name__}")
    horizon, state_count, action_count = offline.envelope.shape
    if _lacks_envelope(agent, (horizon, state_count, action_count)):
        return _attach_envelope(agent, offline.envelope)
    return agent


def _apply_settings(agent: Agent, agent_settings: AgentSettings) -> Agent:
    if isinstance(agent, BonusAgent):
        return dataclasses.replace(agent, settings={**agent.settings, **agent_settings})
    return dataclasses.replace(agent, **agent_settings) if agent_settings else agent


def _make_stationary(agent: Agent) -> Agent:
    if isinstance(agent, GuardedAgent):
        return dataclasses.replace(agent, agent=_make_stationary(agent.agent))
    return dataclasses.replace(agent, stationary=True) if isinstance(agent, Planner) else agent


def _lacks_envelope(agent: Agent, shape: tuple[int, int, int]) -> bool:
    """Return whether `agent` is a user's bonus that reads an envelope, and has none."""
    agent = unwrap_guard(agent)
    if not isinstance(agent, BonusAgent) or agent.envelope is not None:
        return False
    graph = agent.build_program(shape, random_rewards=False).graph
    return any(map(graph.uses, ENVELOPE_INPUTS))


def _attach_envelope(agent: Agent, envelope: Envelope) -> Agent:
    if isinstance(agent, GuardedAgent):
        return dataclasses.replace(agent, agent=_attach_envelope(agent.agent, envelope))
    assert isinstance(agent, BonusAgent)
    return dataclasses.replace(agent, envelope=envelope)


@dataclasses.dataclass(frozen=True)
class _ConstantBuilder:
    """Builds the same agent for every run. Equal instances share compiled programs."""

    agent: Agent

    def __call__(self, _: Offline, /, **agent_settings: object) -> Agent:
        return _apply_settings(self.agent, agent_settings)


def connect_envelope(
    agent_spec: AgentSpec, agent_settings: AgentSettings, shape: tuple[int, int, int]
) -> AgentSpec:
    """Make an `Agent` instance whose bonus reads an envelope receive each run's envelope."""
    agent = agent_spec.source
    if isinstance(agent, Agent) and _lacks_envelope(_apply_settings(agent, agent_settings), shape):
        parameters = agent_spec.parameters | {"envelope"}
        return agent_spec._replace(source=_ConstantBuilder(agent), parameters=parameters)
    return agent_spec


def list_setting_names(source: AgentSource) -> list[str]:
    """List the keyword arguments or fields that `source` accepts."""
    if isinstance(source, str):
        return _list_parameters(BUILT_IN_AGENTS[source].build)
    if isinstance(source, BonusAgent):
        positional_count = 1 + source.sides  # the pair, and the next values of each side
        return _list_parameters(source.bonus)[positional_count:]
    if isinstance(source, Agent):
        return [field.name for field in dataclasses.fields(source)]
    return _list_parameters(source)[1:]  # the first takes the `Offline`


def _list_parameters(function: Callable[..., object]) -> list[str]:
    return [
        VAR_KEYWORD if parameter.kind == parameter.VAR_KEYWORD else parameter.name
        for parameter in inspect.signature(function).parameters.values()
    ]


def parse_agent_specs(name: str, argument: object) -> Mapping[Label, AgentSpec]:
    """Parse names of built-in agents, or a dictionary that labels names, agents and builders."""
    if isinstance(argument, Mapping):
        checks.validate_distinct(name, list(map(str, argument)))
        return {
            str(label): _parse_agent(f"{name}[{label!r}]", source, has_label=True)
            for label, source in argument.items()
        }
    sources = convert_to_list(argument)
    checks.validate_distinct(name, list(map(str, sources)))
    return {
        str(source): _parse_agent(f"{name}[{index}]", source, has_label=False)
        for index, source in enumerate(sources)
    }


def _parse_agent(name: str, source: AgentSource, *, has_label: bool) -> AgentSpec:
    for built_in_name, entry in BUILT_IN_AGENTS.items():
        if source is getattr(agents, built_in_name, entry.build):
            raise ValueError(
                f"{name} is a function of qjax.agents; pass its name, {built_in_name!r}"
            )
    if not (isinstance(source, Agent) or callable(source)):
        checks.validate_choice(name, source, BUILT_IN_AGENTS)
        return AgentSpec(str(source), frozenset(list_setting_names(source)), setting_dims={})
    if not has_label:
        raise ValueError(f"{name} needs a label: pass agents={{'label': agent}}")
    if not isinstance(source, Agent):  # a builder may read any field of its `Offline`
        return AgentSpec(source, frozenset({"envelope", "scale"}), setting_dims={})
    is_planner = isinstance(unwrap_guard(source), Planner)
    return AgentSpec(source, frozenset(["stationary"] if is_planner else []), setting_dims={})
