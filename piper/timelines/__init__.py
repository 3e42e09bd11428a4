"""Predicted and recorded timelines: making, explaining, comparing and storing them."""
