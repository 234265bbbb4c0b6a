"""Segmenting, assignment, time-outs and speculation. No I/O happens here."""
