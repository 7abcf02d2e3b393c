"""Times every combination of the given settings, each in a fresh process."""

import argparse
import itertools
import multiprocessing
import resource
import shlex
import subprocess
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
from interfaces import ENVIRONMENTS, INTERFACES, Case
from timing import measure, print_row, time_call

from qjax.model.mdp import Size
from qjax.utils.limits import get_core_count

COLUMNS = "ns per episode", "set-up, ms per run", "compiling, s", "peak memory, GB"


class Measurement(NamedTuple):
    """The values of `COLUMNS`, and the model's size."""

    ns_per_episode: float
    setup_ms_per_run: float
    compile_seconds: float
    peak_memory_gb: float
    size: Size


def measure_case(case, budget, episodes):
    """Time `case` in this process, with calls of about `budget` seconds or of `episodes`."""
    mdp = case.mdp()
    build_job = INTERFACES[case.interface](case, mdp)
    timing = measure(build_job, budget)
    if episodes:
        job = build_job(episodes)
        # The first call may include compilation.
        loop_seconds = min(time_call(job) for _ in range(2)) - timing.setup_seconds
        timing = timing._replace(seconds_per_episode=loop_seconds / (episodes - 2))
    process = resource.RUSAGE_CHILDREN if case.interface == "command" else resource.RUSAGE_SELF
    return Measurement(
        ns_per_episode=timing.seconds_per_episode / case.runs * 1e9,
        setup_ms_per_run=timing.setup_seconds / case.runs * 1e3,
        compile_seconds=timing.compile_seconds,
        peak_memory_gb=resource.getrusage(process).ru_maxrss * 1024 / 1e9,
        size=mdp.size,
    )


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    models = f"H,S,A or H,S,A,successors or one of {', '.join(ENVIRONMENTS)}"
    parser.add_argument("models", nargs="*", default=["4,3,3", "10,3,3", "10,20,3"], help=models)
    parser.add_argument("--agents", nargs="+", default=["q_shaping"])
    parser.add_argument("--rules", nargs="+", default=["reference"])
    parser.add_argument("--interfaces", nargs="+", default=["sweep"], choices=INTERFACES)
    parser.add_argument("--runs", nargs="+", type=int, default=[256])
    parser.add_argument("--seconds", type=float, default=1, help="length of one timed call")
    parser.add_argument("--episodes", type=int, help="time whole runs of this length instead")
    parser.add_argument(
        "--yardstick", help="a command that, given H S A, prints its ns per episode"
    )
    return parser.parse_args(arguments)


def list_cases(options):
    """List every combination of the options."""
    axes = options.models, options.agents, options.rules, options.interfaces, options.runs
    return itertools.starmap(Case, itertools.product(*axes))


def main():
    options = parse_arguments()
    print(f"JAX {jax.__version__}, {get_core_count()} cores\n")
    columns = COLUMNS + (("yardstick, ns", "ratio") if options.yardstick else ())
    print_row("model", "H, S, A, slots", "agent", "rule", "interface", "runs", *columns)
    print_row(*["---"] * 5, *["--:"] * (1 + len(columns)))
    for case in list_cases(options):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(measure_case, case, options.seconds, options.episodes).result()
        ns_per_episode = result.ns_per_episode
        cells = [
            f"{ns_per_episode:,.0f}" if ns_per_episode > 100 else f"{ns_per_episode:.1f}",
            f"{result.setup_ms_per_run:.2f}",
            f"{result.compile_seconds:.2f}",
            f"{result.peak_memory_gb:.2f}",
        ]
        if options.yardstick:
            arguments = [*shlex.split(options.yardstick), *map(str, result.size.shape)]
            yardstick_ns = float(subprocess.check_output(arguments))
            cells += [f"{yardstick_ns:,.0f}", f"{yardstick_ns / ns_per_episode:.2f}"]
        dimensions = ", ".join(map(str, (*result.size.shape, result.size.slots)))
        print_row(case.model, dimensions, case.agent, case.rule, case.interface, case.runs, *cells)


if __name__ == "__main__":
    main()
