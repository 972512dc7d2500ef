"""Reading, checking, splitting and loading datasets."""
