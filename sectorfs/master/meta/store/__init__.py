"""The master's only truth: one SQL store, on SQLite or PostgreSQL."""
