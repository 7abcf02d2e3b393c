"""The cooperative kernel: a group of threads simulates each run, with one thread for each state."""
