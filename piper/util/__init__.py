"""Plumbing that knows nothing of graphs: text, files, limits, and the user's line for errors."""
