"""Compares the cooperative kernel's compiled PTX, executed by `ptx.py`, with the XLA back end."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import deviceless
import jax
import jax.numpy as jnp
import numpy as np
import ptx
from interfaces import Case, build_named_agent
from jax import lax

import qjax
from qjax.backends.gpu.cooperative.backend import CooperativeBackend
from qjax.backends.gpu.simt import launching, mosaic
from qjax.backends.gpu.simt.geometry import Geometry
from qjax.backends.gpu.simt.language import Table
from qjax.backends.gpu.simt.memory import WORD_BYTES, Buffer
from qjax.ir.graph import ELEMENTWISE

MIN_EQUAL_FRACTION = 0.75  # of the runs: other rounding may break a near-tie differently


class Job(NamedTuple):
    model: str
    agent: str
    rule: str
    run_count: int
    episodes: int
    replan: float = 0
    shared_bytes: int = 99 * 2**10


JOBS = [
    Job("4,3,3", "q_shaping", "paper", run_count=45, episodes=60),  # ten runs a warp, two blocks
    Job("3,40,2,3", "euler", "paper", run_count=4, episodes=40, shared_bytes=4096),  # two warps
    Job("3,2,2", "ucbvi", "sharp", run_count=32, episodes=10**5, replan=1),  # votes and atomics
]
FURTHER_JOBS = [
    Job("3,3,2", "psrl", "paper", run_count=16, episodes=20),
    Job("4,3,3", "q_learning", "paper", run_count=16, episodes=100),
    Job("3,150,2,3", "guarded", "sharp", run_count=4, episodes=300, replan=0.5),
    Job("10,20,3", "tight_q_shaping", "sharp", run_count=4, episodes=30),
]


def execute_ptx(capability, execute_on_gpu, kernel, inputs):
    """Stand in for `execute_on_gpu`."""
    geometry, output_type = kernel.geometry, jax.typeof(inputs[Buffer.INITIAL])

    def compile_and_run(*buffers):
        def launch(*buffers):
            return execute_on_gpu(kernel, dict(zip(inputs, buffers, strict=True)))

        with deviceless.compile_function(capability, launch, *buffers) as directory:
            text = next(directory.glob("*.ptx")).read_text()
        shared_words = geometry.runs_per_block * kernel.memory.get_shared_stride(geometry)
        return ptx.run_kernel(
            text,
            list(map(np.asarray, buffers)),
            output_type.shape,
            block_count=kernel.run_count // geometry.runs_per_block,
            shared_bytes=WORD_BYTES * shared_words,
        )

    result_type = jax.ShapeDtypeStruct(output_type.shape, output_type.dtype)
    return jax.pure_callback(compile_and_run, result_type, *inputs.values())


def find_run_error(capability, job):
    """Describe how the PTX disagrees with XLA on a job, or return None."""
    mdp = Case(job.model, job.agent, job.rule, "run", job.run_count).mdp()
    remaining = np.arange(mdp.size.horizon, -1, -1, np.float32)[:, None]
    upper, q_upper = np.ones(mdp.size.states) * remaining, np.ones(mdp.shape) * remaining[:-1, None]
    envelope = qjax.Envelope(upper, 0 * upper, q_upper, 0 * q_upper, job.rule, floor=0.1 * upper)
    agent = build_named_agent(job.agent, envelope, bonus_scale=0.01)

    def simulate_runs(engine):
        options = {"checkpoints": 2, "replan": job.replan, "engine": engine}
        run = partial(qjax.run, mdp=mdp, agent=agent, episodes=job.episodes, **options)
        return jax.device_get(jax.vmap(run)(jax.random.split(jax.random.key(0), job.run_count)))

    def build_kernel(body, geometry, run_count, _, build=launching.build_kernel):
        return build(body, geometry, run_count, job.shared_bytes)

    with (
        mock.patch.object(CooperativeBackend, "find_unsupported_reason", return_value=None),
        mock.patch.object(launching, "build_kernel", build_kernel),
        mock.patch.object(
            mosaic, "execute_on_gpu", partial(execute_ptx, capability, mosaic.execute_on_gpu)
        ),
    ):
        actual, expected = simulate_runs("cooperative"), simulate_runs("xla")
    is_equal = (actual.visits == expected.visits).all((1, 2, 3))
    is_equal &= np.isclose(actual.regret, expected.regret, rtol=1e-3).all(1)
    if is_equal.mean() < MIN_EQUAL_FRACTION:
        return f"only {is_equal.mean():.0%} of the runs equal XLA's"
    return None


def apply_every_primitive(x, y):
    """Return floats that need each of `ELEMENTWISE`, on each type that it takes."""
    i, j = jnp.int32(10 * x), jnp.int32(10 * y) | 1
    binary = ["add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
    unary = ["neg", "abs", "sign", "square"]
    of_floats = [
        "sqrt",
        "rsqrt",
        "cbrt",
        "log",
        "log1p",
        "exp",
        "exp2",
        "expm1",
        "tanh",
        "erf",
        "logistic",
        "floor",
        "ceil",
        "round",
    ]
    results = [getattr(lax, name)(x) for name in [*unary, *of_floats, "is_finite"]]
    results += [getattr(lax, name)(i) for name in unary]
    for left, right in ((x, y), (i, j), (jnp.uint32(i), jnp.uint32(j))):
        results += [getattr(lax, name)(left, right) for name in binary]
    for left, right in ((i, j), (x > 0, y > 0)):
        results += [left & right, left | right, left ^ right, ~left]
    results += [x**y, lax.pow(x, j), x**5, x**-2, i**3, jnp.round(2 * x), lax.clamp(y, x, y + 1)]
    results += [lax.rem(i, j), lax.rem(jnp.uint32(i), jnp.uint32(j))]
    results += [jnp.bool(x), jnp.uint32(abs(x)), lax.select_n(jnp.int32(abs(j) % 3), x, y, -x)]
    return [jnp.float32(result) for result in results]


def find_arithmetic_error(capability):
    """Describe how the PTX of any elementwise primitive disagrees with XLA, or return None."""
    special = [0, 1, -1, 0.25, 1.25, -2.5, 3, 7]
    arrays = np.random.default_rng(0).normal(0, 3, (2, 128)).astype(np.float32)
    arrays[:, :64] = np.reshape(np.meshgrid(special, special), (2, -1))
    expected = np.array(jax.jit(jax.vmap(apply_every_primitive))(*arrays))
    inputs, outputs = Table((2,), np.float32), Table((len(expected),), np.float32)

    def store_results(_):
        for index, result in enumerate(apply_every_primitive(inputs[0], inputs[1])):
            outputs[index] = result

    kernel = launching.build_kernel(store_results, Geometry(1), arrays.shape[1], shared_bytes=0)
    if missing := {name for name in ELEMENTWISE if f"= {name}" not in str(kernel.phases[1])}:
        return f"apply_every_primitive lacks {sorted(missing)}"
    execute = partial(execute_ptx, capability, mosaic.execute_on_gpu)
    actual = jax.jit(lambda x: launching.launch_kernel(kernel, {inputs: x}, 128, execute)[outputs])(
        arrays
    )
    is_close = np.isclose(actual, expected, rtol=1e-5, atol=1e-7, equal_nan=True).all(1)
    return None if is_close.all() else f"results {np.flatnonzero(~is_close)} differ from XLA's"
