"""Scoring models on held-out photos."""
