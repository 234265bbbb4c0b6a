-- version 1

CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;

-- The columns are explained in master/inode.py.
CREATE TABLE inodes (
    ino INTEGER PRIMARY KEY,
    mode INTEGER NOT NULL,
    nlink INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    gid INTEGER NOT NULL,
    rdev INTEGER NOT NULL,
    size INTEGER NOT NULL,
    allocated INTEGER NOT NULL,
    atime INTEGER NOT NULL,
    mtime INTEGER NOT NULL,
    ctime INTEGER NOT NULL,
    version INTEGER NOT NULL,
    xattr_bytes INTEGER NOT NULL,
    parent INTEGER NOT NULL,
    replication INTEGER NOT NULL,
    sites INTEGER NOT NULL,
    scratch INTEGER NOT NULL,
    from_job INTEGER NOT NULL,
    author INTEGER NOT NULL,
    target BLOB NOT NULL
);

CREATE TABLE entries (
    parent INTEGER NOT NULL,
    name BLOB NOT NULL,
    ino INTEGER NOT NULL,
    cookie INTEGER NOT NULL,
    PRIMARY KEY (parent, name)
) WITHOUT ROWID;
CREATE INDEX entries_in_order ON entries (parent, cookie, ino);
CREATE INDEX entries_by_ino ON entries (ino);

-- A file's slices never overlap. What none covers is a hole.
CREATE TABLE slices (
    ino INTEGER NOT NULL,
    position INTEGER NOT NULL,
    length INTEGER NOT NULL,
    extent BLOB NOT NULL,
    extent_offset INTEGER NOT NULL,
    PRIMARY KEY (ino, position)
) WITHOUT ROWID;
CREATE INDEX slices_by_extent ON slices (extent);

CREATE TABLE xattrs (
    ino INTEGER NOT NULL,
    name BLOB NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (ino, name)
) WITHOUT ROWID;

-- Inodes with no name left, whose space goes once nobody holds them open.
CREATE TABLE orphans (ino INTEGER PRIMARY KEY);

CREATE TABLE sessions (
    id BLOB PRIMARY KEY,
    identity TEXT NOT NULL,
    caches INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE replies (
    session BLOB NOT NULL,
    serial INTEGER NOT NULL,
    reply BLOB NOT NULL,
    PRIMARY KEY (session, serial)
) WITHOUT ROWID;

CREATE TABLE leases (ino INTEGER PRIMARY KEY, session BLOB NOT NULL, fence INTEGER NOT NULL);

-- All the locks on one file, packed.
CREATE TABLE locks (ino INTEGER PRIMARY KEY, held BLOB NOT NULL);

-- Specs that are open for writing. One that has changed is submitted when its last writer closes.
CREATE TABLE drafts (
    ino INTEGER PRIMARY KEY,
    submitter BLOB NOT NULL,
    changed INTEGER NOT NULL,
    spoiled INTEGER NOT NULL
);

-- Runs that have not ended.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    run BLOB NOT NULL,
    claim BLOB NOT NULL
);

-- version 2

-- A row for each lock, packed in a list. The master splits a row that has several when it starts.
CREATE TABLE single_locks (id INTEGER PRIMARY KEY, ino INTEGER NOT NULL, held BLOB NOT NULL);
INSERT INTO single_locks SELECT -ino, ino, held FROM locks;
DROP TABLE locks;
ALTER TABLE single_locks RENAME TO locks;

-- version 3

-- SQLite has no checksums, but its integrity check compares each index with its table. So these
-- repeat all that users stored. PostgreSQL leaves out an index whose name ends in _repeated.
DROP INDEX slices_by_extent;
CREATE INDEX slices_by_extent ON slices (extent, ino, position, length, extent_offset);
CREATE INDEX inodes_repeated ON inodes (
    ino, mode, nlink, uid, gid, rdev, size, allocated, atime, mtime, ctime, version, xattr_bytes,
    parent, replication, sites, scratch, from_job, author, target
);
CREATE INDEX xattrs_repeated ON xattrs (value);

-- And these repeat how each long value ends, as nothing else shows that its last page is zeroed.
CREATE INDEX settings_endings ON settings (substr(value, length(value) - 63)) WHERE length(value) > 700;
CREATE INDEX replies_endings ON replies (substr(reply, length(reply) - 63)) WHERE length(reply) > 700;
CREATE INDEX runs_endings ON runs (substr(run, length(run) - 63)) WHERE length(run) > 3000;

-- version 4

ALTER TABLE inodes ADD COLUMN durability INTEGER NOT NULL DEFAULT 0;
CREATE INDEX durabilities_repeated ON inodes (ino, durability) WHERE durability <> 0;

-- Leases on folders move to a table of their own. No client of an older protocol can resume.
DELETE FROM leases WHERE ino IN (SELECT ino FROM inodes WHERE mode / 4096 = 4);
CREATE TABLE folder_leases (
    ino INTEGER PRIMARY KEY,
    session BLOB NOT NULL,
    fence INTEGER NOT NULL,
    holding_user BLOB NOT NULL,
    write_back INTEGER NOT NULL
);

-- Inode numbers that a session may give to new files, with a bit for each that it has used.
CREATE TABLE inode_ranges (first_ino INTEGER PRIMARY KEY, session BLOB NOT NULL, used BLOB NOT NULL);

-- version 5

-- For snapshots, whose own tables are in meta/history.
ALTER TABLE inodes ADD COLUMN generation INTEGER NOT NULL DEFAULT 0;
ALTER TABLE inodes ADD COLUMN schedule INTEGER NOT NULL DEFAULT 0;
CREATE INDEX generations_repeated ON inodes (ino, generation) WHERE generation <> 0;
CREATE INDEX schedules ON inodes (ino, schedule) WHERE schedule <> 0;

-- version 6

ALTER TABLE inodes ADD COLUMN trash INTEGER NOT NULL DEFAULT 0;
CREATE INDEX trash_settings_repeated ON inodes (ino, trash) WHERE trash <> 0;

-- version 7

-- The birth times of older inodes are not known, and stay 0.
ALTER TABLE inodes ADD COLUMN btime INTEGER NOT NULL DEFAULT 0;
ALTER TABLE inodes ADD COLUMN flags INTEGER NOT NULL DEFAULT 0;

-- version 8

-- A packed ClientRecord, so that a client which is away can be told apart after a restart.
ALTER TABLE sessions ADD COLUMN client BLOB;

-- The sessions that admins have ended lately, whose clients are told so if they come back.
CREATE TABLE evictions (id INTEGER PRIMARY KEY, session BLOB NOT NULL);

-- version 9

ALTER TABLE inodes ADD COLUMN acl BLOB NOT NULL DEFAULT x'';
ALTER TABLE inodes ADD COLUMN default_acl BLOB NOT NULL DEFAULT x'';
ALTER TABLE inodes ADD COLUMN capability BLOB NOT NULL DEFAULT x'';
CREATE INDEX acls_repeated ON inodes (ino, acl, default_acl, capability)
    WHERE acl <> x'' OR default_acl <> x'' OR capability <> x'';

-- version 10

-- Once there is a snapshot every row has a generation, so an index of its own would slow each write.
DROP INDEX generations_repeated;
DROP INDEX inodes_repeated;
CREATE INDEX inodes_repeated ON inodes (
    ino, mode, nlink, uid, gid, rdev, size, allocated, atime, mtime, ctime, version, xattr_bytes,
    parent, replication, sites, scratch, from_job, author, target, btime, flags, generation
);
