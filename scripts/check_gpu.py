"""Checks qjax on a GPU, and prints the results as tables. It exits with 1 if a check fails.

With a GPU, it compares every back end with the CPU, and times each beside a plain `vmap` of `scan`.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # qjax need not be installed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--no-device", action="store_true", help="compile, count instructions, and execute the PTX"
    )
    mode.add_argument("--rehearse", action="store_true", help="test this script on a CPU")
    parser.add_argument(
        "--exhaustive", action="store_true", help="with --no-device, compile every agent"
    )
    options = parser.parse_args()
    if options.no_device:  # before JAX is imported
        os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        import gpu_counts

        sys.exit(not gpu_counts.check_programs(options.exhaustive))
    import gpu_runs

    sys.exit(not gpu_runs.check_backends(rehearse=options.rehearse))


if __name__ == "__main__":
    main()
