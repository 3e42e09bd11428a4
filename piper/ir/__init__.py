"""The types that a graph and a plan are made of."""
