"""Benchmark errorbar against other eval tools on the same workload."""
