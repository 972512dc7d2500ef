"""Plumbing that is not particular to leaves."""
