"""Weights and optimizer state by the model's own names, and the shards of them that devices hold."""
