"""An encrypted copy of the master's database, kept current on slaves, and restoring from it.

The server uses `shipping.Backup`, with `journal.BackupJournal` and `snapshots.DatabaseSnapshots`.
`sector restore` uses `restore` and `salvage`. `format` describes the blobs that both sides share.
"""
