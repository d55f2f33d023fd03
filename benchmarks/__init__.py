"""Each module but `rig` and `load` is a benchmark: `python -m benchmarks.NAME --help`."""
