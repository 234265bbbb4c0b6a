"""Specs, claims and result files."""
