-- version 1

-- A row for each inode in the trash. The columns are explained in table.py.
CREATE TABLE trashed (
    ino INTEGER PRIMARY KEY,
    expires INTEGER NOT NULL,
    files INTEGER NOT NULL,
    size INTEGER NOT NULL,
    source INTEGER NOT NULL,
    is_version INTEGER NOT NULL
);
CREATE INDEX trashed_by_expiry ON trashed (expires, ino);
CREATE INDEX trashed_by_source ON trashed (source) WHERE source <> 0;

-- version 2

-- The copies in the trash that are not yet complete. The columns are explained in backlog.py.
CREATE TABLE unfinished_copies (
    ino INTEGER PRIMARY KEY,
    source INTEGER NOT NULL,
    seconds INTEGER NOT NULL,
    position INTEGER NOT NULL
);

-- version 3

-- Removed files that are yet to be copied. The columns are explained in queue.py.
CREATE TABLE queued_files (
    ino INTEGER PRIMARY KEY,
    name BLOB NOT NULL,
    seconds INTEGER NOT NULL
);

ALTER TABLE trashed ADD COLUMN original INTEGER NOT NULL DEFAULT 0;
CREATE INDEX trashed_by_original ON trashed (original) WHERE original <> 0;
