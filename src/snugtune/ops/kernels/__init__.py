"""Fused kernels. Each module has a kernel's plain form, which is the reference written in PyTorch.

Its programs have the same name: in `programs` they are Triton for a card, and in `c` they are C for a CPU.
"""
