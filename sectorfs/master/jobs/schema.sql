-- version 1

-- Standing jobs, each under the id of its first run, with what its last round read and wrote.
CREATE TABLE standing (id INTEGER PRIMARY KEY, job BLOB NOT NULL);
CREATE INDEX standing_endings ON standing (substr(job, length(job) - 63)) WHERE length(job) > 3000;
