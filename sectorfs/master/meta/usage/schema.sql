-- version 1

-- What one user owns below one folder. The columns are explained in totals.py.
CREATE TABLE folder_usage (
    folder INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,
    files INTEGER NOT NULL,
    linked INTEGER NOT NULL,
    policies INTEGER NOT NULL,
    PRIMARY KEY (folder, uid)
) WITHOUT ROWID;

-- The charges of recent commits, which folder_usage does not yet include.
CREATE TABLE usage_log (id INTEGER PRIMARY KEY, charges BLOB NOT NULL);

-- The folders in which a file is counted, unless that is just the one in its inode.
CREATE TABLE usage_links (ino INTEGER PRIMARY KEY, folders BLOB NOT NULL);

-- The columns are explained in fs/quotas/table.py.
CREATE TABLE quotas (
    kind INTEGER NOT NULL,
    id INTEGER NOT NULL,
    size INTEGER NOT NULL,
    files INTEGER NOT NULL,
    copies INTEGER NOT NULL,
    PRIMARY KEY (kind, id)
) WITHOUT ROWID;
CREATE INDEX quotas_repeated ON quotas (size, files, copies);
