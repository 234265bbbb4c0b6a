"""Framing, typed calls, TLS and transports."""
