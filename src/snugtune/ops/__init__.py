"""Tensor operations of the fast path. They know no model library, and never read a tensor's value.

Tensor names end in their shape: T tokens, B examples, H heads, L and S query and key length, D width,
F feed-forward width, I and O a linear layer's input and output width, R rank, V vocabulary.
"""
