"""The rules that turn events into findings. Each hears every event, and errs towards silence."""
