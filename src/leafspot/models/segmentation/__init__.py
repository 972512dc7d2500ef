"""Models that predict masks."""
