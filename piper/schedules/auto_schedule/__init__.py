"""`schedules.auto`: searches for an order of the passes, under given costs and a memory limit."""
