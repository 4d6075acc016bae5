"""Model families and loading: the only place that knows transformers' models."""
