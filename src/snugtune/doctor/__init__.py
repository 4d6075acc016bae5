"""Diagnosing training scripts that were not written for snugtune. They are read, and never run."""
