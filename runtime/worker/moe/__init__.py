"""Mixtures of experts on a worker: sending tokens to their experts, and running the experts."""
