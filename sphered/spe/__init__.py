"""The SPE host, its confined workers, and the segment runner that they share with `sphere try`."""
