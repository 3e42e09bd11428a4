"""A module's parameters, buffers and optimizer state, in the user's process."""
