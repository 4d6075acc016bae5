"""The Triton programs, each with a function that launches it. They are imported at their first use on a card.

Offsets are in 64 bits, since a long example's activations pass 2**31 numbers. No count of tokens is specialized on,
so a new size of batch compiles nothing. Nothing is tuned by timing, which would take memory that no plan has.
"""
