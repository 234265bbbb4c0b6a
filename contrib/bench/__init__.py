"""Benchmarks. Each compares figures from one run, and checks the results that it times."""
