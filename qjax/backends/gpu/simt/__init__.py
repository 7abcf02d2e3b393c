"""Runs scalar JAX code as the threads of a CUDA kernel, or emulates those threads on any device."""
