"""Connects the inputs of a planner's graph to rows of counts, and to noise."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from qjax.agents.value_iteration import PlannerProgram
from qjax.backends.xla.arrays import reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.executors.counts import Rows, sum_rows
from qjax.backends.xla.executors.evaluation import GraphInputs, GraphValues, Weights, evaluate_graph
from qjax.backends.xla.executors.layouts import DenseLayout
from qjax.backends.xla.samplers import variates
from qjax.ir.graph import Graph, Operation
from qjax.sampling.streams import FIRST_DRAW_STREAM, Noise

# Posterior draws, by the index of their prior in the graph and by their number.
SampledModels = Mapping[tuple[int, int], Weights]


def evaluate_rows(
    program: PlannerProgram,
    targets: Iterable[int],
    known: GraphValues,
    rows: Rows,
    *,
    next_values: Sequence[Array] = (),
    noise: Noise | None = None,
    stage_inputs: Mapping[str, Array] | None = None,
    models: SampledModels | None = None,
    is_hot: bool = True,
) -> GraphValues:
    """Evaluate operations of the program's graph for the pairs of `rows`.

    Args:
        program: it has the graph.
        targets: the indices of the operations.
        known: values that are already computed.
        rows: the pairs.
        next_values: the next stage's values `[S]`, for each side.
        noise: this stage's, if `targets` draw any.
        stage_inputs: further inputs, by name.
        models: posterior draws that all stages share.
        is_hot: whether this runs in every episode.
    """
    divisor = reductions.maximum(rows.n, 1)

    def read_input(operation: Operation) -> Array:
        match operation.get_param("name"):
            case "values":
                return next_values[operation.get_param("side")][:, None]
            case "n":
                return rows.n
            case "reward" if rows.rewards is not None:
                return rows.rewards
            case "squared_reward" if rows.reward_squares is not None:
                return rows.reward_squares / divisor
            case "squared_reward" if rows.rewards is not None:
                return rows.rewards**2
            case "q_upper" | "q_lower" as name if rows.q_bounds is not None:
                return views.read_entry(rows.q_bounds, int(name == "q_lower"))
            case "normal" if noise is not None:
                return variates.sample_normal(noise, rows.n.shape, 1)
            case "exponential" if noise is not None:
                return materialize(-jnp.log(variates.sample_uniform(noise, rows.n.shape, 0)))
            case name:
                return (stage_inputs or {})[name]

    def get_weights(operation: Operation, evaluate_prior: Callable[[], Array]) -> Weights:
        match operation.get_param("weights"):
            case "counts":
                return Weights(rows.counts, divisor)
            case "rewards" if rows.reward_sums is not None:
                return Weights(rows.reward_sums, divisor)
        if models and (key := _get_model_key(operation)) in models:
            return models[key]
        assert noise is not None
        return _sample_posterior(program.graph, operation, noise, rows, evaluate_prior())

    inputs = GraphInputs(
        lane_shape=rows.n.shape[1:],
        read_input=read_input,
        get_weights=get_weights,
        layout=rows.layout,
        propagates_nan=not program.is_nan_free,
        is_hot=is_hot,
    )
    return evaluate_graph(program.graph, targets, known, inputs)


def sample_shared_models(
    program: PlannerProgram, fixed: GraphValues, rows: Rows, noise: Noise
) -> SampledModels:
    """Draw from the posterior once for all stages, which share the counts of `rows`."""
    graph = program.graph
    draws = [
        operation
        for operation in graph.operations
        if operation.get_param("weights") == "posterior" and graph.is_draw_shared(operation)
    ]
    priors = evaluate_rows(program, {draw.operands[1] for draw in draws}, fixed, rows)

    def sample_model(draw: Operation) -> Weights:
        first_stage_noise, prior = noise.derive(0, materialize), priors[draw.operands[1]]
        return materialize(_sample_posterior(graph, draw, first_stage_noise, rows, prior))

    return {_get_model_key(draw): sample_model(draw) for draw in draws}


def _get_model_key(draw: Operation) -> tuple[int, int]:
    return draw.operands[1], draw.get_param("draw", 0)


def _sample_posterior(
    graph: Graph, draw: Operation, noise: Noise, rows: Rows, prior: Array
) -> Weights:
    """Draw weights from Dirichlet(counts + prior)."""
    if index := graph.get_draw_index(draw):
        noise = noise.derive(FIRST_DRAW_STREAM + index, materialize)
    concentration = views.read_entry(rows.counts).astype(jnp.float32) + prior[None]
    weights = variates.sample_dirichlet_weights(noise, concentration)
    return Weights(weights, sum_rows(weights, DenseLayout()))
