"""What runs in the user's process: `launch`, and the `Run` that it returns."""
