"""What runs in a worker process, one for each device."""
