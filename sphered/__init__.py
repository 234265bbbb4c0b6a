"""Sphere: programs run in parallel on the nodes that hold their data."""
