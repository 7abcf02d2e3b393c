"""The table of a sweep's axes.

To add an axis for a keyword of `compute_envelope`, add a row to `AXES` and an argument to `sweep`.
Parsing, grouping, run setup, saved sweeps, config files and plots all read the row.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from qjax.offline.fitting import check_simulated_privacy
from qjax.sweeps import axis_parsing as parsing
from qjax.sweeps.agent_specs import AgentSpec, parse_agent_specs
from qjax.sweeps.algorithms import digest_privacy_formulas
from qjax.sweeps.axis_parsing import Label, Parser
from qjax.utils import checks

ValuesByAxis = Mapping[str, Mapping[Label, Any]]  # by dim, then by label
Options = Mapping[str, Any]  # one run's value of each axis in `OPTION_AXES`


class Binding(enum.Enum):
    """How an axis's value reaches the program that sets up a run."""

    CUSTOM = enum.auto()  # it has a field of `RunSettings`
    STATIC = enum.auto()  # it is an option, and each value compiles a program
    TRACED = enum.auto()  # it is a float32 option, and all values but `neutral` share a program


class WithEnvelope(enum.Enum):
    """What `envelope=`, which replaces the offline phase, does to an axis."""

    KEEP = enum.auto()
    REFUSE = enum.auto()
    INHERIT = enum.auto()  # it takes the envelopes' attribute of the same name


class _Missing(enum.Enum):
    NEUTRAL = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One dim of a sweep.

    Attributes:
        name: the dim in the result, and the key in saved sweeps.
        parse: validates the argument of `sweep`, and labels its values.
        argument: the name of that argument, if it is not `name`.
        default: replaces an argument of None.
        neutral: the value that turns the axis off, if there is one. Agents that do not read the
            axis get it, and saved runs that lack the axis count as having it. A new axis needs
            one, or every saved run is computed again.
        parameters: an agent reads the axis if its builder has one of these parameters. If there
            are none, every agent reads it.
        binding: how a value reaches a run.
        is_fit_option: whether a value is passed to `compute_envelope` and `build_envelope`, as
            the keyword `name`.
        with_envelope: what `envelope=` does to the axis.
        is_always_reported: whether the result has the dim even for a single value.
        can_shrink: whether a saved sweep may be resumed without some of its values.
        has_effect: whether the axis matters, given a run's options. If not, it is `neutral`.
        validate: checks a value other than `neutral` against the sweep's other axes.
        digest_formulas: digests the formulas that a value other than `neutral` brings in, so that
            saved sweeps notice an edit to them.
        format_label: formats a label for plots, if "name = label" does not suffice.
        unread_advice: ends the error message when no agent reads the axis.
    """

    name: str
    parse: Parser
    argument: str | None = None
    default: object = None
    neutral: object = _Missing.NEUTRAL
    parameters: tuple[str, ...] = ()
    binding: Binding = Binding.CUSTOM
    is_fit_option: bool = False
    with_envelope: WithEnvelope = WithEnvelope.KEEP
    is_always_reported: bool = False
    can_shrink: bool = False
    has_effect: Callable[[Options], bool] | None = None
    validate: Callable[[object, ValuesByAxis], None] | None = None
    digest_formulas: Callable[[], str] | None = None
    format_label: Callable[[Label], str] | None = None
    unread_advice: str = ""

    @property
    def has_neutral(self) -> bool:
        return self.neutral is not _Missing.NEUTRAL

    def is_neutral(self, value: object) -> bool:
        return self.has_neutral and value == self.neutral

    def is_read_by(self, agent_spec: AgentSpec) -> bool:
        return not self.parameters or not agent_spec.parameters.isdisjoint(self.parameters)

    def parse_argument(self, argument: object) -> Mapping[Label, object]:
        """Parse the argument of `sweep`, or the default if that is None."""
        name = self.argument or self.name
        return self.parse(name, self.default if argument is None else argument)

    def parse_label(self, label: Label) -> object:
        """Return the value that an option's label in a result stands for."""
        if label == parsing.NONE_LABEL:
            return None
        (value,) = self.parse_argument(label if isinstance(label, str) else [label]).values()
        return value


def _validate_privacy(epsilon: object, axes: ValuesByAxis) -> None:
    for rule in axes["rule"].values():
        check_simulated_privacy(epsilon, rule, stationary=True in axes["stationary"])


_LOG_PARAMETERS = ("data", "envelope")

# In the order of the result's dims. The axes of `settings=` go before "agent", and "seed" is last.
_ROWS = (
    Axis(name="mdp", parse=parsing.parse_items, format_label="MDP = {}".format),
    Axis(
        name="logged_in",
        parse=parsing.parse_items,
        parameters=_LOG_PARAMETERS,
        with_envelope=WithEnvelope.REFUSE,
    ),
    Axis(
        name="behavior",
        parse=parsing.parse_behaviors,
        parameters=_LOG_PARAMETERS,
        with_envelope=WithEnvelope.REFUSE,
    ),
    Axis(
        name="rule",
        parse=parsing.parse_rules,
        default="paper",
        parameters=("envelope", "rule"),
        binding=Binding.STATIC,
        is_fit_option=True,
        with_envelope=WithEnvelope.INHERIT,
    ),
    Axis(
        name="stationary",
        parse=parsing.parse_flags,
        neutral=False,
        parameters=("envelope", "stationary"),
        binding=Binding.STATIC,
        is_fit_option=True,
    ),
    Axis(
        name="split",
        parse=parsing.parse_flags,
        neutral=True,
        parameters=("envelope",),
        binding=Binding.STATIC,
        is_fit_option=True,
        with_envelope=WithEnvelope.REFUSE,
        has_effect=lambda options: options["rule"].splits and not options["stationary"],
        unread_advice=". Only an envelope that is fitted under a rule such as 'paper' has a split",
    ),
    Axis(
        name="privacy",
        parse=parsing.parse_epsilons,
        neutral=None,
        parameters=("envelope",),
        binding=Binding.TRACED,
        is_fit_option=True,
        with_envelope=WithEnvelope.REFUSE,
        validate=_validate_privacy,
        digest_formulas=digest_privacy_formulas,
        format_label=lambda label: (
            "no privacy" if label == parsing.NONE_LABEL else f"ε = {label:g}"
        ),
    ),
    Axis(
        name="replan",
        parse=partial(parsing.parse_numbers, validate=checks.validate_replan),
        neutral=0.0,
        binding=Binding.TRACED,
    ),
    Axis(
        name="delta",
        parse=partial(parsing.parse_numbers, validate=checks.validate_delta),
        default=0.05,
        parameters=("envelope", "delta"),
        binding=Binding.TRACED,
        is_fit_option=True,
        with_envelope=WithEnvelope.INHERIT,
        format_label="δ = {}".format,
    ),
    Axis(
        name="bonus_scale",
        parse=partial(parsing.parse_numbers, validate=checks.validate_non_negative),
        parameters=("scale", "c1", "c2"),
        binding=Binding.TRACED,
        format_label="scale = {}".format,
        unread_advice=(
            ". To scale your own agent, vary one of its arguments with settings=, or read "
            "offline.bonus_scale in the function that builds it"
        ),
    ),
    Axis(name="agent", parse=parse_agent_specs, argument="agents", is_always_reported=True),
    Axis(
        name="K",
        parse=partial(parsing.parse_numbers, validate=checks.validate_count, dtype=int),
        default=0,
        parameters=_LOG_PARAMETERS,
        with_envelope=WithEnvelope.REFUSE,
        is_always_reported=True,
        can_shrink=True,
        format_label="K = {:,}".format,
    ),
    Axis(
        name="envelope",
        parse=parsing.parse_items,
        parameters=("envelope",),
        is_always_reported=True,
    ),
    Axis(
        name="seed",
        parse=parsing.parse_seeds,
        argument="seeds",
        is_always_reported=True,
        can_shrink=True,
    ),
)
AXES = {axis.name: axis for axis in _ROWS}
OPTION_AXES = tuple(axis for axis in _ROWS if axis.binding is not Binding.CUSTOM)
FIT_AXES = tuple(axis for axis in _ROWS if axis.is_fit_option)
