"""Times sweeps of many short runs at (4, 3, 3): their fixed cost, and their growth with seeds."""

import resource
import tempfile
from functools import partial
from pathlib import Path

import matplotlib as mpl
from timing import print_row, time_call

import qjax

AGENT_LISTS = ["q_shaping"], ["q_shaping", "v_shaping"], ["ucbvi"]
FIXED_COST_SEEDS = 51_200
SEED_COUNTS = 10**5, 10**6


def sweep_seeds(agents, seed_count, **options):
    K = 0 if agents == ["ucbvi"] else 20_000
    mdp = qjax.envs.layered(42)
    return qjax.sweep(mdp, agents, K=K, seeds=seed_count, progress=False, **options)


def print_fixed_costs():
    print_row("agents", "µs per run of one episode")
    print_row("---", "--:")
    for agents in AGENT_LISTS:
        job = partial(sweep_seeds, agents, FIXED_COST_SEEDS, episodes=1, checkpoints=1)
        seconds = min(time_call(job) for _ in range(6))  # the first call compiles
        print_row(", ".join(agents), f"{1e6 * seconds / FIXED_COST_SEEDS / len(agents):.1f}")


def save_and_plot(seed_count):
    with tempfile.TemporaryDirectory() as directory:
        options = {"episodes": 100, "checkpoints": 2, "out": Path(directory, "sweep")}
        result = sweep_seeds(["ucbvi", "q_shaping"], seed_count, **options)
        qjax.plot.regret(result).figure.savefig(Path(directory, "regret.png"))


def print_growth():
    print_row("seeds", "seconds", "peak memory, GB")
    print_row("--:", "--:", "--:")
    save_and_plot(SEED_COUNTS[0])  # compile
    for seed_count in SEED_COUNTS:
        seconds = time_call(partial(save_and_plot, seed_count))
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print_row(f"{seed_count:,}", f"{seconds:.1f}", f"{peak_bytes / 1e9:.2f}")


if __name__ == "__main__":
    mpl.use("agg")
    print_fixed_costs()
    print()
    print_growth()
