"""Writing a run for other programs, checking that against the run, and passing it on."""
