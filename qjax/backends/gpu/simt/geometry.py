"""Which run each thread of a block works on."""

from typing import NamedTuple

from jax import Array, lax

from qjax.backends.gpu.launch import WARPGROUP

WARP = 32


class ThreadLocation(NamedTuple):
    run: Array  # within the block
    lane: Array
    is_used: Array


class Geometry(NamedTuple):
    """A *team* of threads shares barriers: a warp of several runs, or the warps of one run."""

    group_size: int

    @classmethod
    def from_parallelism(cls, parallelism: int) -> "Geometry":
        """Give a run this many threads, as far as a block has them, in whole warps above one."""
        if parallelism <= WARP:
            return cls(parallelism)
        return cls(2 * WARP if parallelism <= 2 * WARP else WARPGROUP)

    @property
    def team_size(self) -> int:
        return max(self.group_size, WARP)

    @property
    def runs_per_team(self) -> int:
        return self.team_size // self.group_size

    @property
    def runs_per_block(self) -> int:
        return WARPGROUP // self.team_size * self.runs_per_team

    @property
    def used_team_size(self) -> int:
        return self.runs_per_team * self.group_size

    def locate_thread(self, thread: Array) -> ThreadLocation:
        team, member = lax.div(thread, self.team_size), lax.rem(thread, self.team_size)
        return ThreadLocation(
            run=team * self.runs_per_team + lax.div(member, self.group_size),
            lane=lax.rem(member, self.group_size),
            is_used=self.used_team_size == self.team_size or member < self.used_team_size,  # type: ignore[arg-type]
        )
