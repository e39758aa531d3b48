"""Benchmarks and fault tests that run on a real Dask cluster."""
