"""Chan-Vese solvers, and the leaf and lesion segmentation built on them."""
