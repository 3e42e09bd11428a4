"""A run's state apart from any strategy: where it comes from, and the files that hold it."""
