"""How a planner's backups are clipped. Each function is for one number, and a cap may be None."""

import jax.numpy as jnp
from jax import Array


def clip_q(q: Array, q_cap: Array | None, previous_q: Array | None) -> Array:
    """Clip Q̂ before the greedy choice: at U^Q, and at its last value if it may not rise."""
    for cap in (q_cap, previous_q):
        q = q if cap is None else jnp.minimum(q, cap)
    return q


def clip_v(v: Array, v_cap: Array | None) -> Array:
    """Clip V̂ = max Q̂ after the greedy choice."""
    return v if v_cap is None else jnp.minimum(v, v_cap)
