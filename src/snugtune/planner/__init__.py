"""Predicting memory and time by tracing the real step, and searching for the fastest setup that fits."""
