"""Strategies in files: the JSON format of the paper's authors, and torch's CSV schedules."""
