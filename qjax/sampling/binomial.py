"""Elementwise steps of a binomial sampler that stays right up to 2**31 - 1 trials.

`jax.random.binomial` works in float32 throughout: at 10**8 trials its variance is 1.4 times too
large. Here counts are integers, and only offsets from the mode are floats.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qjax.utils.barrier import Barrier

MIN_REJECTION_MEAN = 10  # below it, the distribution function is inverted
MAX_ATTEMPTS = 32  # all are rejected with a probability below 1e-15
MAX_INVERSION_STEPS = 40  # the probability of later outcomes underflows float32


def compute_odds(weight: Array, other: Array) -> Array:
    """Compute the probability of the rarer outcome, negated if that is failure.

    A float32 close to 1 would have lost the digits of its complement.
    """
    rarer = jnp.minimum(weight, other)
    probability = jnp.where(rarer > 0, rarer / (weight + other), 0)
    return jnp.where(weight < other, probability, -probability)


class InversionState(NamedTuple):
    """A sequential search through the outcomes 0, 1, 2, …"""

    outcome: Array
    successes: Array
    remainder: Array  # of the uniform draw, after the mass of earlier outcomes
    mass: Array  # of `outcome`

    @classmethod
    def from_uniform(cls, uniform: Array, n: Array, p: Array) -> "InversionState":
        return cls(
            outcome=jnp.float32(0),
            successes=jnp.zeros_like(n, jnp.int32),
            remainder=uniform,
            mass=jnp.exp(n * jnp.log1p(-p)),
        )

    @property
    def is_searching(self) -> Array:
        # Rounding can leave a remainder that no outcome covers.
        return (self.remainder >= self.mass) & (self.mass > 1e-9)

    def advance(self, n: Array, odds_ratio: Array) -> "InversionState":
        """Move to the next outcome, where `odds_ratio` is p / (1 - p)."""
        k = self.outcome
        return InversionState(
            outcome=k + 1,
            successes=self.successes + self.is_searching,
            remainder=self.remainder - self.mass,
            mass=self.mass * (odds_ratio * (n - k) * (1 / (k + 1))),
        )


class RejectionSampler(NamedTuple):
    """BTRS: Hörmann, "The generation of binomial random variates", 1993, in his notation."""

    mean: Array
    mode: Array
    failures: Array  # at the mode
    a: Array
    b: Array
    alpha: Array
    slope: Array
    error_at_mode: Array

    @classmethod
    def from_parameters(
        cls, trials: Array, p: Array, mean: Array, barrier: Barrier
    ) -> "RejectionSampler":
        mode = barrier(jnp.floor(mean + p))
        failures = (trials - mode.astype(jnp.int32)).astype(jnp.float32)
        spq = barrier(jnp.sqrt(mean * (1 - p)))
        b = 1.15 + 2.53 * spq
        return cls(
            mean=mean,
            mode=mode,
            failures=failures,
            a=barrier(-0.0873 + 0.0248 * b + 0.01 * p),
            b=b,
            alpha=barrier((2.83 + 5.1 / b) * spq),
            slope=barrier(jnp.log(p * (failures + 1) / ((1 - p) * (mode + 1)))),
            error_at_mode=barrier(
                _compute_stirling_error(mode + 1) + _compute_stirling_error(failures + 1)
            ),
        )

    def attempt(self, first_uniform: Array, v: Array, barrier: Barrier) -> Array:
        """Return the number of successes, or -1 if the attempt is rejected."""
        a, b, mode = self.a, self.b, self.mode
        us, offset = self._propose_offset(first_uniform, barrier)
        log_ratio = (
            offset * self.slope
            - _compute_log_rising_factorial(mode, offset)
            - _compute_log_rising_factorial(self.failures, -offset)
            + self.error_at_mode
        )
        is_possible = (offset >= -mode) & (offset <= self.failures)
        log_v = jnp.log(v * self.alpha * us * us / (a + b * us * us))
        is_accepted = is_possible & (log_v <= log_ratio)
        return jnp.where(is_accepted, mode.astype(jnp.int32) + offset.astype(jnp.int32), -1)

    def attempt_squeeze(self, first_uniform: Array, v: Array, barrier: Barrier) -> Array:
        """Return the result of `attempt` if a test without logarithms accepts it, or else -1."""
        us, offset = self._propose_offset(first_uniform, barrier)
        # Hörmann has 0.92. The margin covers the rounding error of the test in `attempt`.
        is_accepted = (us >= 0.07) & ((0.9 - v) * self.b >= 4.2)
        return jnp.where(is_accepted, self.mode.astype(jnp.int32) + offset.astype(jnp.int32), -1)

    def _propose_offset(self, first_uniform: Array, barrier: Barrier) -> tuple[Array, Array]:
        """Return `us`, and the proposed outcome minus the mode."""
        u = barrier(first_uniform - 0.5)
        us = 0.5 - abs(u)
        offset = (2 * self.a / us + self.b) * u + (self.mean - self.mode + 0.5)
        return us, barrier(jnp.floor(offset))


def _compute_stirling_error(x: Array) -> Array:
    """Compute ln Γ(x) minus Stirling's formula."""
    inverse = 1 / x
    return inverse * (1 / 12 - inverse * inverse / 360)


def _compute_log_rising_factorial(m: Array, j: Array) -> Array:
    """Compute ln((m + j)! / m!) - j·ln(m + 1) + Stirling's error at m + 1, without cancellation."""
    return (m + j + 0.5) * jnp.log1p(j / (m + 1)) - j + _compute_stirling_error(m + j + 1)
