"""The `sphere` command, which submits and watches jobs, tries one segment, and makes indexes.

Its entry point is in `main`. No other package of sphered imports from here.
"""
