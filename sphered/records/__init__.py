"""Record formats, and where their records start and end. No I/O happens here."""
