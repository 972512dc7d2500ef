"""Torch datasets."""
