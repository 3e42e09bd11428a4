"""Traces a function for new shapes in a small part of the time, if it takes a path that is known."""
