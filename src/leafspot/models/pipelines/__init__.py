"""Models composed of other models."""
