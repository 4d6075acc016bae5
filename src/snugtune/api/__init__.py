"""One function for each command. Options are the flags' names, with underscores."""
