"""The slave: keeps extents on one disk, serves them, and follows the master's orders."""
