"""The master's only truth: one SQL store, on SQLite or PostgreSQL.

The master's layers use `store.Store`, and the errors in `database`. The server, the backup and the
admin's commands also open a `database.Database` (`urls` picks the kind), migrate it (`schema`),
check it (`damage`), copy it to PostgreSQL (`move`) and watch its standbys (`replication`).
"""
