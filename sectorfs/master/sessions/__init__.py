"""Clients' sessions: their handles, their caches, and applying their requests once."""
