"""`sphere report`, which draws the record of a job's attempts as one HTML page.

The command is in `cli`, and `page.render` makes the page.
"""
