"""Benchmarks against other libraries, timed in the same run. See `python -m benchmarks --help`."""
