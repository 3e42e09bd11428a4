"""From a region's forward calls to its F, B, BI and BW kernels."""
