"""Copying whole trees between a local disk and Sector, with no mount.

Other packages may use `trees` (`TreeCopy`, `CopySummary`) and `sides` (`LocalSide`, `SectorSide`).
"""
