"""Finds a strategy by simulating many. It uses only public names."""
