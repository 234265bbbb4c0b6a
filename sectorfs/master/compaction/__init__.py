"""Rewrites fragmented files and mostly dead extents in the background.

`plan` decides what is worth rewriting, and does no I/O. `compactor.Compactor` carries that out, and
is all that other packages use.
"""
