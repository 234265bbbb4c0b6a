"""Distant sites on one machine, made of network namespaces. Needs root."""

from contrib.testbed.network import Link, Testbed

__all__ = ["Link", "Testbed"]
