"""Running one job: its inputs, stages, driver and output."""
