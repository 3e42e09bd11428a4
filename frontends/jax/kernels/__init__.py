"""From a region's forward equations to its F, B, BI and BW kernels."""
