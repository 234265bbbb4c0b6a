"""The master's part in `.jobs`: which specs run, as whom, and who may report on them."""
