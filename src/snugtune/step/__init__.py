"""The one training step, which the trainer runs on real tensors and the planner on fake ones."""
