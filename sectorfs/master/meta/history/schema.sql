-- version 1

-- The columns are explained in versions.py. The indexes repeat every column, as those of inodes do.
CREATE TABLE snapshots (
    generation INTEGER PRIMARY KEY,
    slot INTEGER NOT NULL,
    folder INTEGER NOT NULL,
    name BLOB NOT NULL,
    taken INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    period TEXT NOT NULL,
    replication INTEGER NOT NULL,
    sites INTEGER NOT NULL,
    dropped INTEGER NOT NULL,
    holds_copies INTEGER NOT NULL
);
CREATE INDEX snapshots_repeated ON snapshots (
    slot, folder, name, taken, uid, period, replication, sites, dropped, holds_copies
);

-- What the inode `ino` was for the generations above `born` and up to `died`. Its row, slices and
-- xattrs are stored under the number `kept_as`. `keeper` is the newest snapshot that shows it.
CREATE TABLE old_versions (
    kept_as INTEGER PRIMARY KEY,
    ino INTEGER NOT NULL,
    born INTEGER NOT NULL,
    died INTEGER NOT NULL,
    nlink INTEGER NOT NULL,
    parent INTEGER NOT NULL,
    keeper INTEGER NOT NULL
);
CREATE INDEX old_versions_by_ino ON old_versions (ino, died, born, nlink, parent);
CREATE INDEX old_versions_by_keeper ON old_versions (keeper, kept_as);

-- The entries that led to an old version.
CREATE TABLE old_names (
    kept_as INTEGER NOT NULL,
    parent INTEGER NOT NULL,
    name BLOB NOT NULL,
    cookie INTEGER NOT NULL,
    PRIMARY KEY (kept_as, parent, name)
) WITHOUT ROWID;
CREATE INDEX old_names_by_name ON old_names (parent, name, cookie);
CREATE INDEX old_names_in_order ON old_names (parent, cookie);
