"""The record of a job's attempts, and the page that `sphere report` makes of it."""
