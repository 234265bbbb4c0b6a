"""The `sphere` command."""
