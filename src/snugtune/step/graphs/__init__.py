"""CUDA graphs: micro-batches of a few fixed sizes, captured once, checked, and replayed."""
