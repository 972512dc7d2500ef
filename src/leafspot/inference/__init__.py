"""Predictors, which torch models and exported files share."""
