"""Metrics: NumPy functions that reports resample, and the `torchmetrics.Metric`s built on them."""
