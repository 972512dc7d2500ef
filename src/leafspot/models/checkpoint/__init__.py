"""Serialisation of models."""
