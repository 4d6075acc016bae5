"""The rules that need no trace. Each is a function that yields its findings. Nothing here imports torch."""
