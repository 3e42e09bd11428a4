"""Schedule charts."""
