"""Checks a trace by running it beside the user's own code."""
