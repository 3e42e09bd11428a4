"""A region's kernels operator by operator, from which their time and their memory are predicted."""
