"""Compiles an episode loop for an NVIDIA GPU with the real CUDA compiler, and no GPU or driver.

Use one compute capability in each process, as Mosaic keeps the first for its assembler.
"""

import itertools
import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import sass
from jax.experimental import topologies

from qjax.backends import devices
from qjax.backends.execution import advance
from qjax.backends.gpu.simt import launching
from qjax.backends.selection import BACKENDS
from qjax.backends.xla.compiling import GPU_OPTIONS
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import initialize_run
from qjax.backends.xla.executors import build_executor

RUN_COUNT = 1024
CHECKPOINT_COUNT = 128
NON_LAUNCHING_THUNKS = ("While", "CommandBuffer", "AsyncStart", "AsyncDone", "DynamicSliceFusion")
# An H100's properties, which affect only XLA's heuristics.
DEVICE_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    **dict.fromkeys(("threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"), 1024),
    "thread_dim_limit_z": 64,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
    **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
}


# The most shared memory of a block, from the CUDA Programming Guide's table of capabilities.
SHARED_BYTES = {
    (8, 0): 163 * 2**10,
    **dict.fromkeys([(9, 0), (10, 0)], 227 * 2**10),
    **dict.fromkeys([(8, 9), (12, 0)], 99 * 2**10),
}


class XlaCounts(NamedTuple):
    launches: int  # in the code of one episode or epoch
    loops_on_host: int  # loops outside command buffers, which synchronize on every iteration


def _build_sharding(capability):
    extension = "ACCELERATED_FEATURES" if capability >= (9, 0) else "NONE"
    version = f"major: {capability[0]} minor: {capability[1]} feature_extension: {extension}"
    sizes = " ".join(f"{name}: {size}" for name, size in DEVICE_PROPERTIES.items())
    target = (
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {sizes} '
        'driver_version: "13.0.0" runtime_version: "13.0.0" '
        f"cuda_compute_capability {{ {version} }} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(topology.devices), "gpu")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def describe_gpu(capability):
    """Return the CPU, with the properties that make qjax trace code for this GPU."""
    return devices.get_host_device()._replace(
        is_cpu=False,
        memory=DEVICE_PROPERTIES["device_memory_size"],
        capability=capability,
        shared_memory=SHARED_BYTES[capability],
    )


@contextmanager
def compile_function(capability, function, *arguments):
    """Compile for arguments of these shapes, and yield the directory of the compilers' dumps."""
    import nvidia.cu13
    from jax.experimental.mosaic.gpu import utils as mosaic

    sharding = _build_sharding(capability)
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with tempfile.TemporaryDirectory() as directory:
        variables = {
            "PATH": os.pathsep.join([f"{nvidia.cu13.__path__[0]}/bin", os.environ["PATH"]]),
            "MOSAIC_GPU_DUMP_TO": directory,
            **{f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("PTX", "PTXAS", "SASS")},
        }
        with (
            devices.use_device(describe_gpu(capability)),
            mock.patch.dict(os.environ, variables),
            mock.patch.object(mosaic, "_infer_arch", return_value=capability),
        ):
            jax.jit(function).lower(*types).compile(GPU_OPTIONS | {"xla_dump_to": directory})
        yield Path(directory)


def compile_loop(capability, engine, mdp, agent, *, counts_visits=False, replan=None):
    """Compile the episode loop of a sweep. Return its counts and the compile time in seconds."""

    def add_run_axis(tree, length):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape, length), x.dtype), tree)

    def advance_batch(*tables):
        return advance(*tables, BACKENDS[engine], layout, "average")

    executor = build_executor(agent, mdp.shape, mdp.random_rewards, replan)
    environment = jax.eval_shape(lambda: EnvironmentTables.from_mdp(mdp, replan is not None))
    run = jax.eval_shape(
        lambda: initialize_run(jax.random.key(0), mdp, executor, 10**6, counts_visits)
    )
    with devices.use_device(describe_gpu(capability)):
        layout = BACKENDS[engine].choose_layout(mdp.size, RUN_COUNT, executor.traits)
    tables = add_run_axis(environment, 1), add_run_axis(run, layout.width)
    episode_counts = np.int32(0), np.zeros(CHECKPOINT_COUNT, np.int32)
    start_time = time.perf_counter()
    with (
        mock.patch.object(launching, "launch_kernel", wraps=launching.launch_kernel) as launch,
        compile_function(capability, advance_batch, *tables, *episode_counts) as directory,
    ):
        seconds = time.perf_counter() - start_time
        if engine == "xla":
            return _read_xla_counts(directory), seconds
        kernel = launch.call_args.args[0] if launch.called else None
        return sass.read_kernel_counts(directory, kernel), seconds


class _Thunk(NamedTuple):
    depth: int
    kind: str


def _read_xla_counts(directory):
    """Parse the thunk sequence that XLA dumped to `directory`."""
    lines = next(directory.glob("*thunk_sequence_after_thunk_passes.txt")).read_text().splitlines()
    matches = (re.match(r"( *)\d+: k(\w+)", line) for line in lines)
    thunks = [_Thunk(depth=len(match[1]), kind=match[2]) for match in matches if match]

    def find_thunks(kind):
        return [index for index, thunk in enumerate(thunks) if thunk.kind == kind]

    def find_descendants(parent):
        later = range(parent + 1, len(thunks))
        return list(itertools.takewhile(lambda k: thunks[k].depth > thunks[parent].depth, later))

    # The first loop is over checkpoints. The second, over episodes or epochs, contains any others.
    _, *loops = find_thunks("While")
    body = [thunks[index] for index in find_descendants(loops[0])]
    buffered = {index for root in find_thunks("CommandBuffer") for index in find_descendants(root)}
    return XlaCounts(
        launches=sum(thunk.kind not in NON_LAUNCHING_THUNKS for thunk in body),
        loops_on_host=sum(loop not in buffered for loop in loops),
    )
