"""A JAX model's parameters and optimizer state, in the user's process."""
