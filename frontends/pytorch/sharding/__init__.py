"""How each PyTorch operator treats its axes, for tensor parallelism and for the batch's axis."""
