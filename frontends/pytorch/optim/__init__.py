"""torch.optim optimizers on a worker's share of the weights."""
