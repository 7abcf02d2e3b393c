"""Compiles every GPU program for every GPU, and checks its counts against their budgets."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import deviceless
import jax
import numpy as np
import ptx_runs
from interfaces import KERNEL_AGENTS, Case, build_named_agent
from timing import print_row

import qjax
from qjax.utils.limits import get_core_count

CAPABILITIES = ((9, 0), (8, 0), (8, 9), (10, 0), (12, 0))
BUDGET_JAX_VERSION = "0.12.2"


class Program(NamedTuple):
    engine: str
    model: str
    agent: str
    rule: str = "paper"
    interface: str = "sweep"  # `run` also counts visits
    replan: float = 0


class KernelBudget(NamedTuple):
    spilled_bytes: int
    instructions: float  # issued by warps, for one episode of one run


class XlaBudget(NamedTuple):
    launches: int


# The maximum counts on sm_90, with CUDA 13.5. Other versions differ slightly.
BUDGETS = {
    Program("cooperative", "4,3,3", "q_shaping"): KernelBudget(0, 55),
    Program("cooperative", "10,3,3", "q_shaping"): KernelBudget(0, 170),
    Program("cooperative", "10,20,3", "q_shaping"): KernelBudget(0, 3800),
    Program("cooperative", "air_cargo", "q_shaping"): KernelBudget(0, 38_000),
    Program("kernel", "4,3,3", "q_shaping"): KernelBudget(0, 46.1),
    Program("kernel", "4,3,3", "ucbvi", interface="run"): KernelBudget(0, 45.3),
    Program("kernel", "4,3,3", "q_shaping", "sharp"): KernelBudget(0, 60.5),
    Program("xla", "4,3,3", "q_shaping"): XlaBudget(launches=14),
    Program("xla", "10,20,3", "q_shaping"): XlaBudget(launches=68),
    Program("xla", "4,3,3", "q_shaping", replan=0.01): XlaBudget(launches=53),
}
FURTHER_BUDGETS = {
    Program("kernel", "10,3,3", "ucbvi", interface="run"): KernelBudget(1900, 186),
    Program("xla", "10,100,4,3", "ucbvi", interface="run"): XlaBudget(launches=55),
    Program("kernel", "4,3,3", "q_shaping", interface="run"): KernelBudget(0, 46.9),
    Program("kernel", "4,3,3", "own_bonus"): KernelBudget(0, 55.5),
    Program("kernel", "10,3,3", "ucbvi", "sharp", "run"): KernelBudget(1900, 239),
    Program("xla", "4,3,3", "ucbvi", interface="run"): XlaBudget(launches=14),
    Program("xla", "10,20,3", "ucbvi", interface="run"): XlaBudget(launches=69),
    Program("xla", "10,20,3", "q_shaping", "sharp"): XlaBudget(launches=96),
    Program("xla", "10,100,4,3", "q_shaping"): XlaBudget(launches=62),
    Program("xla", "10,20,3", "q_shaping", replan=0.01): XlaBudget(launches=109),
    Program("xla", "10,100,4,3", "q_shaping", replan=0.01): XlaBudget(launches=197),
}
ON_EVERY_GPU = [
    Program("kernel", "3,2,1", "tight_q_shaping", "sharp", "run"),
    Program("cooperative", "10,20,3", "q_shaping"),  # whose counts only some GPUs can share
    Program("cooperative", "3,2,2", "ucbvi", "sharp", "run", replan=0.01),
]
ON_ONE_GPU = [
    *(Program("kernel", "3,2,2", agent, rule, "run") for agent, rule in KERNEL_AGENTS),
    *(Program(x, "3,1,1", "q_learning", interface="run") for x in ("kernel", "cooperative")),
    Program("cooperative", "3,2,2", "psrl"),
    Program("cooperative", "20,2000,4,5", "guarded", "sharp"),
]
FURTHER_PROGRAMS = [
    *(
        Program(engine, model, agent, rule, interface="run")
        for engine in ("kernel", "cooperative")
        for model in ("4,3,3", "3,2,1", "3,1,2", "3,1,1")
        for agent, rule in KERNEL_AGENTS
    ),
    *(Program(x, "4,3,3", name) for x in ("cooperative", "xla") for name in ("psrl", "rlsvi")),
    Program("cooperative", "maze", "guarded", "sharp", replan=0.01),
]


def list_programs(capability, is_exhaustive):
    programs = [*ON_EVERY_GPU, *FURTHER_PROGRAMS * is_exhaustive]
    if has_budgets(capability):
        programs = [*BUDGETS, *[*FURTHER_BUDGETS] * is_exhaustive, *programs, *ON_ONE_GPU]
    return list(dict.fromkeys(programs))


def has_budgets(capability):
    return (capability, jax.__version__) == (CAPABILITIES[0], BUDGET_JAX_VERSION)


def compile_program(capability, program):
    """Return the program's counts and compile time in seconds, or an error message and 0."""
    case = Case(program.model, program.agent, program.rule, program.interface, runs=1)
    mdp = case.mdp()
    v = np.zeros((mdp.size.horizon + 1, mdp.size.states), np.float32)
    q = np.zeros(mdp.shape, np.float32)
    envelope = qjax.Envelope(v, v, q, q, rule=qjax.rules.resolve_rule(program.rule))
    try:
        return deviceless.compile_loop(
            capability,
            program.engine,
            mdp,
            build_named_agent(program.agent, envelope),
            counts_visits=program.interface == "run",
            replan=program.replan or None,
        )
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.200}", 0


def compile_programs(capability, is_exhaustive):
    return {x: compile_program(capability, x) for x in list_programs(capability, is_exhaustive)}


def execute_programs(is_exhaustive):
    """Return the error, or None, of each test of the cooperative kernel's PTX."""
    capability = CAPABILITIES[0]
    jobs = ptx_runs.JOBS if has_budgets(capability) else ptx_runs.JOBS[:1]
    errors = {"every elementwise function": ptx_runs.find_arithmetic_error(capability)}
    for job in jobs + ptx_runs.FURTHER_JOBS * is_exhaustive:
        errors[f"{job.agent} on {job.model}, replan={job.replan}"] = ptx_runs.find_run_error(
            capability, job
        )
    return errors


def find_error(program, counts, budget):
    """Describe why `program` fails its check, or return None."""
    if isinstance(counts, str):
        return counts
    if program.engine == "xla" and counts.loops_on_host:
        return "a loop is outside the command buffers"
    for name, limit in budget._asdict().items() if budget else ():
        if getattr(counts, name) is None or getattr(counts, name) > limit:
            return f"over its budget of {tuple(budget)}"
    return None


def print_counts(capability, results):
    """Print one row for each program, and return whether all pass."""
    budgets, errors = BUDGETS | FURTHER_BUDGETS if has_budgets(capability) else {}, []
    for program, (counts, seconds) in results.items():
        errors.append(find_error(program, counts, budgets.get(program)))
        names = "registers", "spilled_bytes", "instructions", "launches"
        cells = ["" if (x := getattr(counts, name, None)) is None else x for name in names]
        architecture = "sm_{}{}".format(*capability)
        print_row(architecture, *program, *cells, f"{seconds:.1f}", errors[-1] or "ok")
    return not any(errors)


def check_programs(is_exhaustive):
    """Print the counts and the tests of the PTX, and return whether all pass."""
    print(f"JAX {jax.__version__}, no device\n")
    headings = "registers", "spilled bytes", "instructions", "launches", "compiling, s"
    print_row("GPU", *Program._fields, *headings, "verdict")
    print_row(*["---"] * 7, *["--:"] * len(headings), "---")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(get_core_count(), 6), context, max_tasks_per_child=1) as pool:
        execution = pool.submit(execute_programs, is_exhaustive)
        all_results = pool.map(compile_programs, CAPABILITIES, [is_exhaustive] * len(CAPABILITIES))
        passed = all(list(map(print_counts, CAPABILITIES, all_results)))
        errors = execution.result()
    print()
    print_row("PTX, executed on the CPU", "verdict")
    print_row("---", "---")
    for name, error in errors.items():
        print_row(name, error or "ok")
    return passed and not any(errors.values())
