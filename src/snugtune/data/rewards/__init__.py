"""What scores a sampled answer under GRPO."""
