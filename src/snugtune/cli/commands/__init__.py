"""The commands, in the same groups as the functions of `api`."""
