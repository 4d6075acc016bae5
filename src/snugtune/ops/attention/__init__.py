"""Attention over examples that lie end to end, each seeing only itself."""
