"""The master's part in `.jobs`: which specs run, as whom, and who may report on them.

The master never parses a spec or runs a job. It turns a finished spec into a run, lets one sphered
claim that run, and fences the run's results and output. It also starts a standing job's next run
when its input has changed. Other packages use only `spool.add_spool` and `rules.SpoolRules`.
"""
