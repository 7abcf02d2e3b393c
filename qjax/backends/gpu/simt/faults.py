"""Detects, in emulated threads, what a GPU would get wrong without notice.

Two accesses to one word race if they come from different threads with no barrier between them,
unless both are loads or both are atomic. Shadow memory holds the latest accesses to each word.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.backends.gpu.launch import WARPGROUP
from qjax.backends.gpu.simt.language import VECTOR_WIDTH

MAX_BARRIER_COUNT = 2**32 // WARPGROUP  # later barriers do not fit a tag, so races go undetected


class Fault(enum.IntFlag):
    DATA_RACE = enum.auto()
    OUT_OF_BOUNDS = enum.auto()
    DIVERGENT_BARRIER = enum.auto()


class AccessKind(enum.IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC = 2


CONFLICTS = np.array([[x != y or x == AccessKind.STORE for y in AccessKind] for x in AccessKind])


class LoggedAccess(NamedTuple):
    words: Array  # [thread, 1]: the first that each accesses
    is_active: Array  # [thread]
    width: int
    kind: AccessKind


class Detector(NamedTuple):
    # [word, kind, 2]: the latest barrier count, with the highest lane and with the lowest.
    tags: Array
    barrier_counts: Array  # [thread], like `faults`
    faults: Array

    @classmethod
    def from_sizes(cls, word_count: int, thread_count: int) -> "Detector":
        return cls(
            tags=jnp.zeros((word_count, len(AccessKind), 2), np.uint32),
            barrier_counts=jnp.ones(thread_count, np.uint32),
            faults=jnp.zeros(thread_count, np.int32),
        )

    def report(self, fault: Fault, is_faulty: Array) -> "Detector":
        return self._replace(faults=self.faults | is_faulty * np.int32(fault))

    def check_races(self, accesses: Sequence[LoggedAccess], lanes: np.ndarray) -> "Detector":
        """Record accesses that no barrier separates. Their order does not matter."""
        columns = [(k, offset) for k, x in enumerate(accesses) for offset in range(x.width)]
        numbers, offsets = np.array(columns, np.int32).T
        kinds = np.array([access.kind for access in accesses], np.int32)[numbers]
        first_words = jnp.concatenate([access.words for access in accesses], 1)
        is_active = jnp.stack([access.is_active for access in accesses], 1)
        words = jnp.where(is_active, first_words, -VECTOR_WIDTH)[:, numbers] + offsets[None]
        lane_codes = np.stack([lanes, WARPGROUP - 1 - lanes], -1).astype(np.uint32)
        own = (self.barrier_counts * WARPGROUP)[:, None, None] + lane_codes[:, None]
        tags = self.tags.at[words, kinds[None]].max(own, mode="drop", wrap_negative_indices=False)
        # Only another lane's access since the last barrier can leave a tag above this thread's.
        latest = tags.at[words].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        is_race = ((latest > own[:, :, None]) & CONFLICTS[None, kinds, :, None]).any((1, 2, 3))
        is_race &= self.barrier_counts < MAX_BARRIER_COUNT
        return self._replace(tags=tags).report(Fault.DATA_RACE, is_race)
