"""The model families that have a fast path. Each runs layers of ours over the weights that transformers holds."""
