"""Strategies in the JSON format of the paper's authors: an array of entries, each with an `op`."""
