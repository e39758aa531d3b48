"""The benchmark of the adaptive gate: `python -m benchmarks.gate --help`."""
