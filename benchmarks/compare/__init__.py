"""The fabric beside its peers, on the same simulated engines: `python -m benchmarks.compare`."""
