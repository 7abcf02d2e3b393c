"""What both kernels need of a launch, without importing Pallas."""

from qjax.backends import devices

WARPGROUP = 128  # the threads of a block
MIN_CAPABILITY = (8, 0)


def find_device_reason() -> str | None:
    """Return why the current device cannot run a kernel, or None if it can."""
    device = devices.get_current_device()
    if device.capability < MIN_CAPABILITY:
        return (
            f"the kernel needs an NVIDIA GPU of compute capability 8.0 or more, not {device.kind}"
        )
    return None
