"""Decoding, name matching, resizing, packed masks and drawing."""
