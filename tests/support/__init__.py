"""Simulated data, servers and assertions for the tests and the benchmarks. This package imports neither."""
