"""The benchmarks' parts. `bench.py` and `bench_scale.py`, one folder up, are the commands."""
