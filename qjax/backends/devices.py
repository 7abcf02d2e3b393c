"""The device that code is being traced for."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from qjax.utils import limits, memory

DEFAULT_SHARED_BYTES = 99 * 2**10  # of the smallest supported GPU

_current_device = jax.make_user_context(None)  # JAX's caches tell its values apart


class Device(NamedTuple):
    handle: Any
    kind: str
    is_cpu: bool
    memory: int  # the bytes that JAX may use
    capability: tuple[int, ...] = ()  # of an NVIDIA GPU
    shared_memory: int = DEFAULT_SHARED_BYTES  # the most that one of its thread blocks may use

    def require_memory(self, job: str, estimate: float, advice: str) -> None:
        memory.require_available(job, estimate, advice, None if self.is_cpu else self.memory)


@functools.cache
def describe_device(handle: Any) -> Device:
    if handle.platform == "cpu":
        return Device(handle, handle.device_kind, True, limits.get_memory_bytes())
    is_cuda = "cuda" in handle.client.platform_version.lower()
    capability = tuple(map(int, handle.compute_capability.split("."))) if is_cuda else ()
    # Some of JAX's allocators keep no statistics.
    limit = (handle.memory_stats() or {}).get("bytes_limit") or 2**32
    shared_memory = handle.shared_memory_per_block_optin if is_cuda else DEFAULT_SHARED_BYTES
    return Device(handle, handle.device_kind, False, limit, capability, shared_memory)


def list_local_devices() -> list[Device]:
    """List the devices that a sweep may use: JAX's default if the user has set it, or else all."""
    default = jax.config.jax_default_device
    if default is None or isinstance(default, str):
        return list(map(describe_device, jax.local_devices(backend=default)))
    return [describe_device(default)]


def get_current_device() -> Device:
    return _current_device.value or list_local_devices()[0]


def find_device(tree: object) -> Device:
    """Return the device that any of these arrays is committed to, or else the current one."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            handle = next(iter(leaf.devices()))
            return (
                get_current_device()
                if handle == get_current_device().handle
                else describe_device(handle)
            )
    return get_current_device()


def get_host_device() -> Device:
    """Return the CPU, or the current device if the user has hidden the CPU from JAX."""
    if get_current_device().is_cpu:
        return get_current_device()
    try:
        return describe_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return get_current_device()


@contextmanager
def use_device(device: Device) -> Iterator[None]:
    with _current_device(device), jax.default_device(device.handle):
        yield
