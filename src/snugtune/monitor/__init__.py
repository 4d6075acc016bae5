"""Measuring a job while it runs, judging what is measured, and feeding trackers."""
