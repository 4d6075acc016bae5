"""Following what a Python script would do, on its syntax tree alone. Nothing here imports torch."""
