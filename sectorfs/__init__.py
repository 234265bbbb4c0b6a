"""Sector: a replicated file system that spans distant sites."""
