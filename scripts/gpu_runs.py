"""Compares every back end with the CPU on a real GPU, and times them."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import baseline
import jax
import numpy as np
from interfaces import CUSTOM_AGENTS, KERNEL_AGENTS, Case, build_named_agent
from timing import K, print_row, time_call

import qjax
from qjax.backends import devices, validation

RUN_COUNT = 128
EPISODE_COUNT = 1000
BONUS_SCALE = 0.1  # small enough for the bonus to fall below its cap in so few episodes
REPLAN = 0.1
TIMED_SECONDS = 1.0
TIMEOUT_SECONDS = 240  # no throughput is timed later than this, and no epochs twice as late


class Comparison(NamedTuple):
    """One job, to run on the host and on each of `engines`."""

    engines: list[str]
    mdp: qjax.MDP
    agent: str
    rule: str
    interface: str = "run"
    replan: float = 0


class RunResults(NamedTuple):
    """Tables whose last axis is the run."""

    visits: np.ndarray
    regret: np.ndarray


def split_keys(run_count):
    return jax.random.split(jax.random.key(0), run_count)


def fit_host_envelope(mdp, rule):
    with devices.use_device(devices.get_host_device()):
        return qjax.fit_envelope(qjax.collect(jax.random.key(0), mdp, K), rule=rule)


def simulate_with_run(comparison, engine):
    host = devices.get_host_device()
    with devices.use_device(host):
        envelope = fit_host_envelope(comparison.mdp, comparison.rule)
        agent = build_named_agent(comparison.agent, envelope, bonus_scale=BONUS_SCALE)
    with devices.use_device(host if engine == "host" else devices.get_current_device()):
        run = partial(
            qjax.run,
            mdp=jax.device_get(comparison.mdp),
            agent=jax.device_get(agent),
            episodes=EPISODE_COUNT,
            checkpoints=1,
            engine="xla" if engine == "host" else engine,
            replan=comparison.replan,
        )
        result = jax.vmap(run)(split_keys(RUN_COUNT))
    return RunResults(
        visits=np.moveaxis(result.visits, 0, -1), regret=np.moveaxis(result.regret, 0, -1)
    )


def simulate_with_sweep(comparison, engine):
    result = qjax.sweep(
        comparison.mdp,
        {comparison.agent: CUSTOM_AGENTS.get(comparison.agent, comparison.agent)},
        K=K,
        seeds=RUN_COUNT,
        episodes=EPISODE_COUNT,
        checkpoints=1,
        bonus_scale=BONUS_SCALE,
        replan=comparison.replan,
        rule=comparison.rule,
        engine=engine,
        record=get_visits,
        progress=False,
    )
    return RunResults(
        visits=np.moveaxis(result.recorded.values[0, 0], 0, -1),
        regret=np.moveaxis(result.regret.values[0, 0], 0, -1),
    )


def get_visits(snapshot):
    return snapshot.visits


SIMULATORS = {"run": simulate_with_run, "sweep": simulate_with_sweep}


def list_comparisons(engines, small_mdp, large_mdp, *, rehearse):
    jobs = [Comparison(engines, small_mdp, agent, rule) for agent, rule in KERNEL_AGENTS]
    general_engines = [engine for engine in engines if engine != "kernel"]
    sparse_mdp = qjax.envs.random_sparse(0, horizon=10, states=100, actions=4)
    jobs += [Comparison(general_engines, x, "q_shaping", "paper") for x in (large_mdp, sparse_mdp)]
    jobs += [
        Comparison(general_engines, small_mdp, x, "paper") for x in ("psrl", "rlsvi", "guarded")
    ]
    if rehearse:
        jobs = jobs[:1]
    jobs.append(Comparison(general_engines, small_mdp, "q_shaping", "sharp", replan=REPLAN))
    if not rehearse:  # on a large model, XLA samples short epochs otherwise than the CPU
        jobs.append(Comparison(["cooperative"], large_mdp, "q_shaping", "sharp", replan=REPLAN))
    return [job._replace(interface=interface) for job in jobs for interface in SIMULATORS]


def compare_with_host(gpu, comparison):
    """Return (engine, fraction of runs with the host's visits, error or None) for each engine."""
    simulate = SIMULATORS[comparison.interface]
    outcomes = []
    with devices.use_device(gpu):
        expected = simulate(comparison, "host")
        for engine in comparison.engines:
            try:
                actual = simulate(comparison, engine)
                is_equal = (actual.visits == expected.visits).reshape(-1, RUN_COUNT).all(0)
                agreement = f"{is_equal.mean():.0%}"
                error_message = validation.find_long_run_error(list(actual), list(expected))
            except Exception as error:
                agreement = ""
                error_message = f"{type(error).__name__}: {error!s:.200}".replace("\n", " ")
            outcomes.append((engine, agreement, error_message))
    return outcomes


def print_comparison_table(gpu, comparisons):
    """Return whether every back end agrees with the host."""
    headings = "agent", "rule", "interface", "engine", "runs with the CPU's visits", "verdict"
    print_row("H, S, A, slots", *headings)
    print_row(*["---"] * 7)
    passed = True
    with ThreadPoolExecutor(8) as pool:  # nearly all of their time is compilation
        all_outcomes = pool.map(partial(compare_with_host, gpu), comparisons)
        for job, outcomes in zip(comparisons, all_outcomes, strict=True):
            dimensions = (*job.mdp.shape, job.mdp.size.slots)
            interface = f"{job.interface}, replan={job.replan}" if job.replan else job.interface
            for engine, agreement, error_message in outcomes:
                status = error_message or "ok"
                print_row(dimensions, job.agent, job.rule, interface, engine, agreement, status)
                passed &= not error_message
    return passed


def measure_episodes_per_second(engine, mdp, run_count, budget):
    """Measure the steady-state throughput, from a job's time minus that of two episodes."""
    envelope = jax.device_get(fit_host_envelope(mdp, "reference"))

    def build_job(episodes):
        if engine == "plain":
            run = partial(baseline.q_shaping, mdp=mdp, envelope=envelope, episodes=episodes)
            return partial(jax.jit(jax.vmap(run)), split_keys(run_count))
        options = {"envelope": envelope, "seeds": run_count, "episodes": episodes, "checkpoints": 2}
        return partial(qjax.sweep, mdp, "q_shaping", **options, engine=engine, progress=False)

    def time_compiled_job(episodes):
        job = build_job(episodes)
        if engine == "plain" or episodes == 2:
            job()  # compile
        return time_call(job)

    setup_seconds = time_compiled_job(2)
    episodes = 16
    loop_seconds = 0
    while loop_seconds < max(budget, setup_seconds / 2):
        episodes *= 4 if loop_seconds > budget / 16 else 16
        loop_seconds = time_compiled_job(episodes) - setup_seconds
    return run_count * (episodes - 2) / loop_seconds


def print_throughput_table(jobs, budget, deadline):
    """Time each (mdp, run count, engines) of `jobs`, beside the plain baseline and the host."""
    headings = "runs", "engine", "episodes per second", "times plain", "1,024 runs of 10⁶, s"
    print_row("H, S, A", *headings)
    print_row("---", *["--:"] * 5)
    for mdp, run_count, engines in jobs:
        baseline_throughput = None
        for engine in ("plain", *engines, "host"):
            if time.monotonic() > deadline:
                print_row(mdp.shape, f"{run_count:,}", engine, "out of time", "", "")
                continue
            throughput = measure_episodes_per_second(engine, mdp, run_count, budget)
            baseline_throughput = baseline_throughput or throughput
            print_row(
                mdp.shape,
                f"{run_count:,}",
                engine,
                f"{throughput:.2e}",
                f"{throughput / baseline_throughput:.1f}",
                f"{1.024e9 / throughput:,.1f}" if run_count == 1024 else "",
            )


def print_epoch_table(jobs, deadline):
    """Time 10⁹ episodes with `replan`, for each (mdp, run count, engines) of `jobs`."""
    headings = "runs", "engine", "mean regret after 10⁹ episodes, replan=0.01", "seconds"
    print_row("H, S, A", *headings)
    print_row("---", *["--:"] * 4)
    for mdp, run_count, engines in jobs:
        for engine in (*engines, "host"):
            if time.monotonic() >= deadline:
                return
            options = {"seeds": run_count, "engine": engine, "replan": 0.01, "progress": False}
            sweep = partial(qjax.sweep, mdp, "ucbvi", checkpoints=1, **options)
            sweep(episodes=2)  # compile
            start_time = time.perf_counter()
            regret = float(sweep(episodes=10**9).regret.mean())
            elapsed = time.perf_counter() - start_time
            print_row(mdp.shape, f"{run_count:,}", engine, f"{regret:,.0f}", f"{elapsed:.1f}")


def check_backends(rehearse):
    """Print all tables, and return whether the comparisons pass. `rehearse` allows a CPU."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    gpu = devices.get_current_device()
    print(f"qjax {qjax.__version__}, JAX {jax.__version__}, {gpu.kind} {gpu.capability}\n")
    if gpu.is_cpu and not rehearse:
        print("JAX sees no GPU. Install the cuda extra, or pass --no-device.")
        return False
    engines = ["xla"] if rehearse else ["kernel", "cooperative", "xla"]
    small = qjax.envs.layered(42)
    large = qjax.envs.layered(42, horizon=10, states=20, actions=3)
    passed = print_comparison_table(gpu, list_comparisons(engines, small, large, rehearse=rehearse))

    print()
    if rehearse:
        print_throughput_table([(small, 32, engines)], TIMED_SECONDS / 50, deadline)
    else:
        cargo = Case("air_cargo", "q_shaping", "paper", "sweep", runs=4096).mdp()
        jobs = [(small, 32_768, engines), *((mdp, 4096, engines[1:]) for mdp in (large, cargo))]
        jobs.append((small, 1024, engines))
        print_throughput_table(jobs, TIMED_SECONDS, deadline)

    print()
    jobs = [(small, 1024, engines[1:]), (large, 4096, ["cooperative"])]
    print_epoch_table([(small, 8, engines)] if rehearse else jobs, deadline + TIMEOUT_SECONDS)
    return passed
