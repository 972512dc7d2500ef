"""The validated index of a dataset: its samples, groups, splits and audit."""
