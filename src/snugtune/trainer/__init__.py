"""Running a plan: the loop, what watches it, and the run folder."""
