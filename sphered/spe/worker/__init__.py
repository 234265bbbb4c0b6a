"""What runs inside a sandbox: a parent with its imports done, and a forked process for each job.

The host starts it with `python -m`, and imports only `messages` from here.
"""
