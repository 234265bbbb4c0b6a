"""Copying whole trees between a local disk and Sector, with no mount."""
