"""How each JAX primitive treats its axes, for tensor parallelism and for the batch's axis."""
