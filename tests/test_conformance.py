"""Every back end and layout gives the runs of XLA on the dense model, one run at a time.

The reference is itself compared with the float64 oracle in `tests/agents`. To add a back end, add a
row to `BACKENDS`: `select_cells` then adds the cells that cover it.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import oracle
import pytest
from cases import (
    emulate_gpu,
    get_envelope_tables,
    get_float64_tables,
    make_keys,
    make_ragged_mdp,
    make_random_mdp,
)
from numpy.testing import assert_array_equal

import qjax
from qjax.agents.registry import BUILT_IN_AGENTS

RUN_COUNTS = {"small": 32, "large": 8}  # 32 runs fill a CPU's lanes
EPISODES, EPISODES_WITH_EPOCHS, REPLAN = 400, 20_000, 0.2
BONUS_SCALE = 0.002  # so that a bonus leaves its cap within the run
# Only a large model has a sparse layout.
LAYOUTS = [("small", "dense"), ("large", "dense"), ("large", "padded"), ("large", "ragged")]
VARIANTS = ["plain", "stationary", "random_rewards", "guard", "realised_start"]

# The agents of a family differ only in arithmetic. Any other agent is a family by itself.
FAMILIES = {
    "shaping": [*(name for name in oracle.AGENTS if name != "ucbvi_pooled")],
    "offline_counts": ["ucbvi_pooled", "ucbvi_empirical_bernstein_pooled"],
    "bonus": ["euler", "mvp", "ucbvi_empirical_bernstein"],
    "gaussian": ["envelope_sampling", "guarded", "rlsvi"],
    "dirichlet": ["psrl", "psrl_pooled"],
}
SHARP_AGENTS = {"q_shaping", "ucbvi_pooled", "tight_q_shaping", "envelope_sampling", "guarded"}
NON_PLANNERS = {"q_learning", "pessimistic"}


class Cell(NamedTuple):
    backend: str
    model: str
    layout: str
    agent: str
    variant: str
    replan: float

    @property
    def family(self):
        return next((name for name in FAMILIES if self.agent in FAMILIES[name]), self.agent)

    @property
    def reference(self):
        return self._replace(backend="xla", layout="dense")


def run_separately(run, run_keys):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(run, run_keys))


def run_in_lanes(run, run_keys):
    return jax.vmap(run)(run_keys)


def run_on_emulated_gpu(run, run_keys):
    with emulate_gpu():
        return jax.jit(jax.vmap(run))(run_keys)


def fits_kernel(cell):
    is_deterministic = cell.family not in ("gaussian", "dirichlet")
    is_supported_variant = cell.variant not in ("stationary", "random_rewards")
    return cell.model == "small" and is_deterministic and is_supported_variant and not cell.replan


def samples_epochs_as_counts(cell):
    """Return False where the reference samples short epochs as trajectories, unlike a GPU."""
    return not (cell.model == "large" and cell.replan)


class Backend(NamedTuple):
    engine: str
    run_batch: Callable
    supports: Callable[[Cell], bool]
    min_equal_fraction: float = 1.0  # of the runs: other rounding may break a near-tie differently
    regret_tolerance: float = 1e-5  # relative
    episodes: int = EPISODES  # of a small model, without epochs


BACKENDS = {
    "xla": Backend("xla", run_separately, lambda cell: True),
    "lanes": Backend("xla", run_in_lanes, lambda cell: cell.model == "small", regret_tolerance=0),
    "emulated_gpu": Backend("xla", run_on_emulated_gpu, samples_epochs_as_counts, 0.75, 1e-3),
    "interpreter": Backend("interpret", run_in_lanes, fits_kernel, 0.9, episodes=12),
    "emulator": Backend("emulate", run_in_lanes, lambda cell: True, 0.75, 1e-3, episodes=2000),
}

QUICK_CELLS = [
    Cell("lanes", "small", "dense", "q_shaping", "guard", REPLAN),
    Cell("xla", "large", "ragged", "v_shaping", "plain", 0),
]


def is_supported(cell):
    """Return whether the agent and the back end support the cell, as docs/agents.md states."""
    if cell.agent in NON_PLANNERS and (cell.replan or cell.variant == "stationary"):
        return False
    if cell.variant == "random_rewards" and cell.agent not in SHARP_AGENTS | NON_PLANNERS:
        return False
    return (cell.agent, cell.variant) != ("guarded", "guard") and BACKENDS[cell.backend].supports(
        cell
    )


def list_requirements(cell):
    """List the agent, and the pairs of factor values, that a cell covers.

    A variant is not paired with the family: it wraps or feeds every family in the same way.
    """
    shared = {"backend": cell.backend, "layout": cell.layout, "replan": cell.replan}.items()
    others = {"family": cell.family, "variant": cell.variant, "model": cell.model}.items()
    pairs = {*itertools.combinations(shared, 2), *itertools.product(shared, others)}
    return {*pairs, (("agent", cell.agent),)}


def is_required_in_ci(requirement):
    """Leave out the pairs that take the longest to compile for what they add."""
    factors = dict(requirement)
    if factors.keys() == {"backend", "variant"}:
        return factors["backend"] not in ("interpreter", "emulated_gpu")
    if factors.get("layout") == "padded" and factors.keys() & {"backend", "replan"}:
        return factors.get("backend") == "xla"
    return factors.keys() not in ({"family", "layout"}, {"family", "backend"})


def estimate_compile_cost(cell):
    cost = (1 + (cell.model == "large")) * (1 + bool(cell.replan))
    return 2 * cost**2 if cell.backend == "emulator" else cost


def select_cells():
    """Extend `QUICK_CELLS` greedily, and return each cell's marks.

    The slow cells cover each supported requirement that `is_required_in_ci`, and the exhaustive
    cells the others.
    """
    product = itertools.product(BACKENDS, LAYOUTS, BUILT_IN_AGENTS, VARIANTS, (0, REPLAN))
    cells = [Cell(backend, *layout, *rest) for backend, layout, *rest in product]
    covers = {
        cell: list_requirements(cell) | list_requirements(cell.reference)
        for cell in cells
        if is_supported(cell) and cell != cell.reference
    }
    selected = dict.fromkeys(QUICK_CELLS, ())
    uncovered = set().union(*covers.values()).difference(*map(covers.get, selected))
    references = {cell.reference for cell in selected}

    def compute_gain(cell):
        program_count = 1 if cell.reference in references else 2
        return len(covers[cell] & required) / (program_count * estimate_compile_cost(cell))

    for mark, is_required in (pytest.mark.slow, is_required_in_ci), (pytest.mark.exhaustive, bool):
        while required := set(filter(is_required, uncovered)):
            selected[cell := max(covers, key=compute_gain)] = mark
            uncovered -= covers[cell]
            references.add(cell.reference)
    return selected


@functools.cache
def build_mdp(model, layout, stationary=False, random_rewards=False):
    if model == "small":
        P, r, initial = get_float64_tables(make_random_mdp(1, (3, 2, 2)))
        P, r = (P[0], r[0]) if stationary else (P, r)
        return qjax.MDP(P, r, initial, horizon=3, random_rewards=random_rewards)
    mdp = make_ragged_mdp(1, stationary=stationary, hub_size=12, random_rewards=random_rewards)
    assert mdp.size.entries
    return {"ragged": mdp, "padded": mdp.with_slots(12), "dense": mdp.with_slots(100)}[layout]


def collect_data(mdp, episodes):
    horizon, states, actions = mdp.shape
    behavior = np.random.default_rng(1).dirichlet(np.ones(actions), (horizon, states))
    return qjax.collect(jax.random.key(0), mdp, episodes, behavior)


def build_envelope(mdp, rule):
    """Build valid bounds in NumPy, with random widths so that only some of the clips bind."""
    P, r, _ = get_float64_tables(mdp)
    margins = np.random.default_rng(0).uniform(0, 1, (2, *mdp.shape))
    q = oracle.values(P, r)[1]
    q_upper, q_lower = q + margins[0], (q - margins[1]).clip(0)
    upper, lower = (np.pad(table.max(-1), ((0, 1), (0, 0))) for table in (q_upper, q_lower))
    floor = oracle.values(P, r, q_lower.argmax(-1))[0]
    return qjax.Envelope(upper, lower, q_upper, q_lower, rule, 0.05, floor=0.98 * floor)


def build_agent(cell, mdp):
    rule = "sharp" if cell.agent in SHARP_AGENTS else "paper"
    envelope, build = build_envelope(mdp, rule), BUILT_IN_AGENTS[cell.agent].build
    constant = 0.3 if rule == "sharp" else 10 * BONUS_SCALE
    settings = {"envelope": envelope, "rule": rule, "stationary": cell.variant == "stationary"}
    settings |= {"scale": BONUS_SCALE, "c1": constant, "c2": constant}
    parameters = inspect.signature(build).parameters
    if "data" in parameters:
        settings["data"] = collect_data(mdp, 10)
    agent = build(**{name: settings[name] for name in parameters if name in settings})
    return qjax.agents.guarded(agent, envelope) if cell.variant == "guard" else agent


@functools.cache
def simulate_cell(cell, episodes):
    """Return the regret and the visits of each run."""
    backend, variant = BACKENDS[cell.backend], cell.variant
    mdp = build_mdp(cell.model, cell.layout, variant == "stationary", variant == "random_rewards")
    agent, start = build_agent(cell, mdp), "realised" if variant == "realised_start" else "average"
    options = {"checkpoints": 3, "start": start, "replan": cell.replan, "engine": backend.engine}

    def run(key):
        result = qjax.run(key, mdp, agent, episodes, **options)
        assert result.engine == backend.engine
        return result.regret, result.visits

    return jax.device_get(backend.run_batch(run, make_keys(RUN_COUNTS[cell.model])))


def parametrize_cell(cell, marks):
    name = "-".join([*cell[:-1], "epochs" if cell.replan else "episodes"])
    return pytest.param(cell, id=name, marks=marks)


@pytest.mark.parametrize("cell", [*itertools.starmap(parametrize_cell, select_cells().items())])
def test_run_matches_reference(cell):
    backend = BACKENDS[cell.backend]
    episodes = backend.episodes if cell.model == "small" else EPISODES
    episodes = EPISODES_WITH_EPOCHS if cell.replan else episodes
    regret, visits = simulate_cell(cell, episodes)
    expected_regret, expected_visits = simulate_cell(cell.reference, episodes)
    assert (expected_regret[:, -1] > 0).any()
    is_equal = (visits == expected_visits).all((1, 2, 3))
    is_equal &= np.isclose(regret, expected_regret, backend.regret_tolerance, atol=0).all(1)
    assert is_equal.mean() >= backend.min_equal_fraction


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["padded", "ragged"])
def test_collect_matches_dense_layout(layout):
    actual, expected = (collect_data(build_mdp("large", x), 50_000) for x in (layout, "dense"))
    for name in ("counts", "split_counts", "visits"):
        assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["padded", "ragged"])
def test_fit_envelope_matches_dense_layout(layout):
    actual, expected = (
        get_envelope_tables(
            qjax.fit_envelope(collect_data(build_mdp("large", x), 50_000), rule="sharp")
        )
        for x in (layout, "dense")
    )
    for actual_table, expected_table in zip(actual, expected, strict=True):
        assert_array_equal(actual_table, expected_table)
