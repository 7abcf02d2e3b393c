"""Selects the back end for `run` and for `sweep`."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qjax.backends import devices
from qjax.backends.base import Backend
from qjax.backends.benchmark_cache import BenchmarkResult
from qjax.backends.executor import Traits
from qjax.backends.gpu.backend import INTERPRETER, KERNEL
from qjax.backends.gpu.cooperative.backend import COOPERATIVE, EMULATOR
from qjax.backends.xla.backend import HOST, XLA
from qjax.model.mdp import MDP
from qjax.utils import checks

BACKENDS: dict[str, Backend] = {
    x.name: x for x in (XLA, KERNEL, COOPERATIVE, INTERPRETER, EMULATOR, HOST)
}
# What "auto" tries on a machine with a GPU, in order. `run` stays on the caller's device.
SWEEP_CANDIDATES: tuple[Backend, ...] = (HOST, KERNEL, COOPERATIVE, XLA)
RUN_CANDIDATES = tuple(backend for backend in SWEEP_CANDIDATES if not backend.uses_host)
# Compiling for a GPU takes about this long, so no shorter job can gain from another candidate.
MIN_SECONDS_TO_COMPARE = 5.0


class Selection(NamedTuple):
    backend: Backend
    fallback_reasons: list[str]

    def log_fallbacks(self) -> None:
        for reason in self.fallback_reasons:
            logging.getLogger(__name__).warning(f"qjax: {reason}; using {self.backend.name!r}")


def validate_engine(engine: str, allows_host: bool) -> None:
    names = [name for name, backend in BACKENDS.items() if allows_host or not backend.uses_host]
    checks.validate_choice("engine", engine, ["auto", *names])


def select_backend(
    engine: str,
    mdp: MDP,
    traits: Traits,
    candidates: Sequence[Backend],
    benchmark: Callable[[Backend], BenchmarkResult],
    previous: str | None = None,
) -> Selection:
    """Select a back end for the current device.

    Args:
        engine: a key of `BACKENDS`, which is not validated against the CPU, or `"auto"`.
        mdp, traits: the model, and the agent's traits.
        candidates: those that `"auto"` tries, in order. It takes the fastest that is valid.
        benchmark: validates a back end, and estimates the job's seconds on it.
        previous: the name of the one that ran the job's saved runs. It is kept while it works.
    """
    device, reasons = devices.get_current_device(), list[str]()
    if engine != "auto":
        if reason := BACKENDS[engine].find_unsupported_reason(mdp, traits):
            raise ValueError(f"engine is {engine!r}, but {reason}; use engine='auto'")
        return Selection(BACKENDS[engine], [])

    def estimate_seconds(backend: Backend) -> float:
        result = benchmark(backend)
        if result.error_message and not result.is_cached:
            reasons.append(f"engine {backend.name!r} on {device.kind} {result.error_message}")
        return math.inf if result.error_message else result.seconds

    supported = [x for x in candidates if not x.find_unsupported_reason(mdp, traits)]
    if device.is_cpu:  # all that are left would be the same program
        supported = supported[:1]
    if previous and BACKENDS.get(previous) not in supported:
        reason = "ran the saved runs, but cannot be used"
        reasons.append(f"engine {previous!r} on {device.kind} {reason}")
    elif previous and (previous == HOST.name or estimate_seconds(BACKENDS[previous]) < math.inf):
        return Selection(BACKENDS[previous], reasons)
    if len(supported) == 1:
        return Selection(supported[0], reasons)
    seconds: dict[Backend, float] = {}
    for backend in supported:
        if min(seconds.values(), default=math.inf) > MIN_SECONDS_TO_COMPARE:
            seconds[backend] = estimate_seconds(backend)
    return Selection(min(seconds, key=seconds.__getitem__), reasons)
