"""Arrays, trees, name patterns and torch's own settings, which every frontend uses."""
