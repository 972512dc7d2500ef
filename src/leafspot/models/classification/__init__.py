"""Models that predict a class."""
