"""The PRNG keys that a sweep derives from a seed."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.backends.xla.backend import MAX_SETUP_LANES
from qjax.backends.xla.compiling import jit_with_options
from qjax.sampling.streams import derive_root


class SeedKeys(NamedTuple):
    offline: Array
    online: Array

    @property
    def privacy_noise(self) -> Array:
        return jax.random.fold_in(self.offline, 1)


def derive_keys(seed: ArrayLike) -> SeedKeys:
    """Derive the PRNG keys of the runs with this seed."""
    keys = _split_seed(seed)
    return SeedKeys(offline=keys[0], online=keys[1])


def derive_roots(seeds: np.ndarray) -> SeedKeys:
    """Compute `derive_root` of the keys of each seed, as `[3, seed]`.

    JAX's hash is slow to compile, so it has a program of its own, which all sweeps share.
    """
    derive = jit_with_options(_derive_roots, is_hot=False)
    if len(seeds) >= MAX_SETUP_LANES:
        return derive(seeds)
    roots = jax.device_get(derive(np.resize(seeds, MAX_SETUP_LANES)))
    return jax.tree.map(lambda words: words[:, : len(seeds)], roots)


def _split_seed(seed: ArrayLike) -> Array:
    return jax.random.split(jax.random.key(seed, impl="threefry2x32"))


def _derive_roots(seeds: Array) -> SeedKeys:
    roots = jax.vmap(lambda seed: jax.vmap(derive_root)(_split_seed(seed)), out_axes=-1)(seeds)
    return SeedKeys(offline=roots[0], online=roots[1])
