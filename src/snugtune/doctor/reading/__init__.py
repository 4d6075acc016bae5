"""From files to Python statements, launch lines, configs and log text. Nothing here imports torch."""
