"""Fused kernels for a card. Each module has a kernel's plain form, and its namesake in `programs` has the Triton."""
