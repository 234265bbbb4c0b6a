"""A sealed copy of a SQLite store, kept current on slaves, and restoring from it."""
