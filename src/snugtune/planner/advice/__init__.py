"""Rules that `plan`, `train` and `doctor` share."""
