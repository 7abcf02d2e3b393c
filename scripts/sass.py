"""Counts a kernel's instructions in the SASS listing that Mosaic dumps."""

import re
from typing import NamedTuple

from jax.extend import core

from qjax.backends.gpu.simt.geometry import WARP


class KernelCounts(NamedTuple):
    registers: int
    spilled_bytes: int
    # Issued by warps for one episode of one run, if every branch is taken. None if that depends
    # on the data.
    instructions: float | None


class Loop(NamedTuple):
    first: int  # in instructions
    end: int

    @property
    def length(self):
        return self.end - self.first


class TracedLoop(NamedTuple):
    trip_count: int | None
    inner_loops: list["TracedLoop"]


def read_kernel_counts(directory, kernel):
    """Parse the dumps in `directory`. `kernel` is None for the one-thread kernel."""
    report = next(directory.glob("*.ptxas")).read_text()
    loops = _parse_loops(next(directory.glob("*.sass*")).read_text())
    longest = max(loops, key=lambda loop: loop.length)
    if kernel is None:  # its episode is straight-line code
        instructions = longest.length / WARP
    else:  # the longest is over checkpoints
        episode_loop = max(_find_inner_loops(longest, loops), key=lambda loop: loop.length)
        *_, checkpoint_loop = _list_traced_loops(kernel.phases[1].jaxpr)
        (traced_loop,) = checkpoint_loop.inner_loops
        instructions = _count_instructions(episode_loop, traced_loop, loops)
        warps_per_run = kernel.geometry.team_size / WARP / kernel.geometry.runs_per_team
        instructions = instructions and instructions * warps_per_run
    return KernelCounts(
        registers=int(re.search(r"(\d+) registers", report)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", report)[1]),
        instructions=instructions and round(instructions, 1),
    )


def _parse_loops(listing):
    """List the ranges of the backward branches, up to the exit that ends the main code."""
    label_offsets, ends, offset = {}, {}, 0
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\.L_x_\d+):", line.strip()):
            label_offsets[label[1]] = offset
        offset += bool(re.search(r"/\*[0-9a-f]{4,}\*/", line))
        if (branch := re.search(r"BRA.*\((\.L_x_\d+)\)", line)) and branch[1] in label_offsets:
            ends[label_offsets[branch[1]]] = offset
        if "EXIT" in line and "@" not in line:
            break
    return [Loop(first, end) for first, end in sorted(ends.items())]


def _find_inner_loops(outer, loops):
    def contains(left, right):
        return left != right and left.first <= right.first and right.end <= left.end

    inner = [loop for loop in loops if contains(outer, loop)]
    return [loop for loop in inner if not any(contains(other, loop) for other in inner)]


def _list_traced_loops(jaxpr):
    loops = []
    for equation in jaxpr.eqns:
        if equation.primitive.name != "while":
            inner_jaxprs = core.jaxprs_in_params(equation.params)
            loops += [loop for inner in inner_jaxprs for loop in _list_traced_loops(inner)]
            continue
        # `fold_range` tests only `index < count`.
        tests = equation.params["cond_jaxpr"].eqns
        bound = tests[0].invars[-1] if len(tests) == 1 else None
        trip_count = int(bound.val) if isinstance(bound, core.Literal) else None
        inner_loops = _list_traced_loops(equation.params["body_jaxpr"].jaxpr)
        loops.append(TracedLoop(trip_count, inner_loops))
    return loops


def _count_instructions(loop, traced_loop, loops):
    """Count one iteration. No loop is unrolled, so the listing has the traced ones, in order."""
    inner_loops, total = _find_inner_loops(loop, loops), loop.length
    if len(inner_loops) != len(traced_loop.inner_loops):
        return None
    for inner, traced in zip(inner_loops, traced_loop.inner_loops, strict=True):
        iteration = _count_instructions(inner, traced, loops)
        if iteration is None or traced.trip_count is None:
            return None
        total += traced.trip_count * iteration - inner.length
    return total
