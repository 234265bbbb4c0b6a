-- version 1

-- The statements of recent commits, until the slaves have them. See journal.py.
CREATE TABLE backup_log (position INTEGER PRIMARY KEY, term TEXT NOT NULL, statements BLOB NOT NULL);
