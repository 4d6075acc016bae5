"""A mixture of experts. In shapes, E is experts, K those that a token visits, and S the T x K slots."""
