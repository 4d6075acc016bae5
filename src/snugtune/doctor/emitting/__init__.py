"""The job file that `--emit` writes, and what it lacks of the original."""
