"""Fine-tune the biggest language model a machine can hold, as fast as it can go."""
