"""PyTorch operator calls as a tape holds them."""
