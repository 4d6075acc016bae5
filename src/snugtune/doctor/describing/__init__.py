"""From what a script would do to the settings that it would train with. Nothing here imports torch."""
