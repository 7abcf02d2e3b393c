"""`run`: one online experiment."""

from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.agents.base import Agent
from qjax.backends import batching, devices, resuming, selection
from qjax.backends.recording import Record, check_record
from qjax.backends.resuming import Fingerprint
from qjax.backends.run_benchmark import benchmark_run
from qjax.backends.state import CheckpointMetrics, RunState
from qjax.backends.user_code import compute_code_version
from qjax.backends.xla.environment_tables import STARTS
from qjax.backends.xla.executors import build_executor
from qjax.model.mdp import MDP, check_mdp
from qjax.online.checkpoints import (
    DEFAULT,
    Checkpoints,
    extend_checkpoints,
    find_reported_indices,
    resolve_checkpoints,
)
from qjax.utils import checks
from qjax.utils.pytree import STATIC, Node


class ResumeState(Node):
    """What it takes to resume a run."""

    run_state: RunState
    fingerprints: dict[str, Fingerprint]  # by the name of the argument of `run`
    checkpoint_bytes: bytes = field(metadata=STATIC)
    start: str = field(metadata=STATIC)
    record: Record | None = field(metadata=STATIC)

    @property
    def checkpoint_episodes(self) -> np.ndarray:
        return np.frombuffer(self.checkpoint_bytes, np.int32)


class Result(Node):
    """What `run` returns. If a traced argument was invalid, regret is NaN and visits are -1.

    Attributes:
        regret: cumulative regret at each checkpoint, in the units of the rewards.
        episodes: the checkpoints. The last is T.
        visits: how often each pair was played online, `[H, S, A]`.
        recorded: what `record` returned, with a leading axis for the checkpoints, or None.
        trusts_envelope: whether the agent had kept its envelope, at each checkpoint, or None if
            it never tests one.
        engine: the name of the back end that ran it.
        replan: η, which is 0 if there was a plan for every episode.
    """

    regret: Array
    episodes: Array
    visits: Array
    recorded: Any
    resume_state: ResumeState = field(repr=False)
    engine: str = field(metadata=STATIC)
    replan: ArrayLike
    trusts_envelope: Array | None


def run(
    key: Array,
    mdp: MDP,
    agent: Agent,
    episodes: int,
    *,
    checkpoints: Checkpoints = DEFAULT,
    start: str = "average",
    engine: str = "auto",
    record: Record | None = None,
    resume: Result | None = None,
    replan: ArrayLike = 0.0,
) -> Result:
    """Let an agent learn online, and measure its regret exactly.

    Args:
        key: a PRNG key.
        mdp: the environment.
        agent: from `qjax.agents`.
        episodes: T, a Python integer up to 2**31 - 1.
        checkpoints: when to record the regret: a count of evenly spaced points, `"log"` for 20 in
            each decade, or rising episode numbers. T is always included.
        start: `"average"` averages each episode's regret over the start distribution;
            `"realised"` takes it at the state that the episode started in.
        engine: `"auto"`, `"xla"`, or a GPU's `"kernel"` or `"cooperative"`. `"interpret"` and
            `"emulate"` run those two slowly on any device.
        record: a function from a `Now` to any arrays, which is called at each checkpoint.
        resume: an earlier result of the same key, MDP and agent, to resume until
            `episodes`. It keeps that result's `record`.
        replan: η, from 0 to 1. Above 0, the agent keeps each policy until some count may have grown
            by that fraction, and the cost grows with log T. It may be traced.

    Returns:
        A `Result`, with `.regret` `[checkpoint]` and `.visits` `[H, S, A]`.
    """
    requested = resolve_checkpoints(episodes, checkpoints)
    checks.validate_choice("start", start, STARTS)
    selection.validate_engine(engine, allows_host=False)
    valid = check_mdp(mdp)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent, such as qjax.agents.ucbvi(), got {agent!r:.80}")
    check_record(record)
    valid &= agent.check(mdp, int(requested[-1]))
    eta, is_valid_eta = _validate_replan(replan)
    valid &= is_valid_eta
    uses_epochs = checks.is_traced(eta) or eta > 0
    executor = build_executor(agent, mdp.shape, mdp.random_rewards, eta if uses_epochs else None)
    key, mdp, executor = checks.forbid_derivative(
        "regret has no derivative", (checks.validate_prng_key(key), mdp, executor)
    )
    identity = {"key": key, "mdp": mdp, "agent": executor}
    fingerprints = {name: Fingerprint.from_tree(value) for name, value in identity.items()}

    checkpoint_episodes, first_episode, run_state = requested, 0, None
    if resume is not None:
        valid &= _check_resume(resume, fingerprints, start, eta, int(requested[-1]))
        if resuming.depends_on_total(mdp, executor):
            raise ValueError(f"cannot resume: this agent {resuming.NOT_ANYTIME}")
        if record not in (None, resume.resume_state.record):
            raise ValueError("record is not that of resume, which a run keeps; leave it out")
        earlier = resume.resume_state.checkpoint_episodes
        checkpoint_episodes = extend_checkpoints(earlier, requested)
        first_episode = int(earlier[-1])
        run_state, record = resume.resume_state.run_state, resume.resume_state.record

    upcoming = np.insert(checkpoint_episodes[checkpoint_episodes > first_episode], 0, first_episode)
    with devices.use_device(devices.find_device((key, mdp, executor))):
        benchmark = partial(benchmark_run, mdp=mdp, executor=executor, start=start)
        selected = selection.select_backend(
            engine, mdp, executor.traits, selection.RUN_CANDIDATES, benchmark
        )
        selected.log_fallbacks()
        code_version = compute_code_version(key, mdp, executor, record)
        options = batching.RunOptions(start, selected.backend, record, code_version)
        run_state, metrics, visits = batching.simulate_run(
            batching.RunInputs(key, mdp, executor, run_state), upcoming, options
        )
    if resume is not None:
        reported = find_reported_indices(checkpoint_episodes, requested)
        checkpoint_episodes = checkpoint_episodes[reported]
        before = CheckpointMetrics(resume.regret, resume.recorded, resume.trusts_envelope)
        metrics = jax.tree.map(lambda *parts: jnp.concatenate(parts)[reported], before, metrics)

    regret = checks.mask_invalid(valid, metrics.regret)
    if checks.is_traced(valid):
        visits = jnp.where(valid, visits, -1)
        run_state = run_state._replace(regret=regret[-1])
    return Result(
        regret=regret,
        episodes=jnp.asarray(checkpoint_episodes),
        visits=visits,
        recorded=metrics.recorded,
        resume_state=ResumeState(
            run_state=run_state,
            fingerprints=fingerprints,
            checkpoint_bytes=checkpoint_episodes.tobytes(),
            start=start,
            record=record,
        ),
        engine=selected.backend.name,
        replan=eta,
        trusts_envelope=metrics.trusts_envelope,
    )


def _validate_replan(replan: ArrayLike) -> tuple[Array | np.float32, checks.Flag]:
    eta = checks.validate_scalar("replan", replan)
    is_valid = checks.validate_replan("replan", eta)
    if not checks.is_traced(eta):
        return np.float32(eta), is_valid
    # An invalid traced value gets the longest epochs, as its result is discarded.
    return jnp.where(is_valid, jnp.float32(eta), 1), is_valid


def _check_resume(
    resume: Result,
    fingerprints: dict[str, Fingerprint],
    start: str,
    eta: Array | np.float32,
    episodes: int,
) -> checks.Flag:
    if not isinstance(resume, Result):
        raise TypeError(f"resume must be a result of qjax.run, got {type(resume).__name__}")
    state = resume.resume_state
    if state.fingerprints["key"].checksum.ndim:
        raise ValueError("resume holds a stack of runs; use jax.vmap over it and their keys")
    if episodes <= (completed_count := state.checkpoint_episodes[-1]):
        raise ValueError(
            f"episodes is {episodes}; expected the new total, above the {completed_count} played"
        )
    if start != state.start:
        raise ValueError(
            f"cannot resume: start={start!r} differs from the {state.start!r} of resume"
        )
    if not checks.is_traced(eta, resume.replan) and eta != resume.replan:
        raise ValueError(
            f"cannot resume: replan={eta:g} differs from resume.replan={resume.replan:g}"
        )
    valid: checks.Flag = True
    for name, fingerprint in fingerprints.items():
        is_same = fingerprint.matches(state.fingerprints[name])
        if checks.is_traced(is_same):
            valid &= is_same
        elif not is_same:
            raise ValueError(
                f"cannot resume: {name} differs from that of resume; pass the same one"
            )
    return valid
