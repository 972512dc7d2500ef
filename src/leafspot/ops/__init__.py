"""Tensors in, tensors out: no parameters and no files."""
