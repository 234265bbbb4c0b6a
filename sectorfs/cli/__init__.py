"""The `sector` command."""
