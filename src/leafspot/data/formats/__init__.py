"""Readers and encoders of label files, with a module for each format."""
