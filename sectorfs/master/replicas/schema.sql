-- version 1

-- A forgotten slave keeps its row, so that its id is never used again.
CREATE TABLE slaves (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    store BLOB NOT NULL,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    socket TEXT NOT NULL,
    draining INTEGER NOT NULL,
    forgotten INTEGER NOT NULL
);

-- The cohort names the slaves that hold the extent, and its policy: see catalog.py.
CREATE TABLE extents (
    id BLOB PRIMARY KEY,
    length INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    synced INTEGER NOT NULL,
    cohort TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX extents_by_cohort ON extents (cohort, id, length);

-- A closed grant has an empty session.
CREATE TABLE grants (id BLOB PRIMARY KEY, session BLOB NOT NULL, term BLOB NOT NULL) WITHOUT ROWID;
CREATE INDEX grants_by_session ON grants (session);

-- Extents that were committed and then released, unless their grant is closed.
CREATE TABLE tombstones (extent BLOB PRIMARY KEY) WITHOUT ROWID;

-- Each time that a master served from this database, and the last commit that it made.
CREATE TABLE terms (id BLOB PRIMARY KEY, last_commit INTEGER NOT NULL) WITHOUT ROWID;

-- The values of user.sector.sites, which inodes name by number.
CREATE TABLE site_lists (id INTEGER PRIMARY KEY, sites TEXT NOT NULL);

-- Files and folders whose extents may still carry an earlier policy.
CREATE TABLE policy_walks (id INTEGER PRIMARY KEY, ino INTEGER NOT NULL);

-- version 2

-- The host that a slave is on: see hosts.py.
ALTER TABLE slaves ADD COLUMN failure_domain TEXT NOT NULL DEFAULT '';
UPDATE slaves SET failure_domain = host;

-- version 3

-- A grant's id is a series' prefix and a count. One that was issued, and has no row, is closed.
CREATE TABLE grant_series (
    prefix BLOB PRIMARY KEY,
    issued INTEGER NOT NULL,
    term BLOB NOT NULL
) WITHOUT ROWID;

-- version 4

-- With every column, so that SQLite's integrity check finds a flipped bit in any.
DROP INDEX extents_by_cohort;
CREATE INDEX extents_by_cohort ON extents (cohort, id, length, checksum, synced);
