"""Models that predict boxes."""
