"""For each kind of step, what becomes of the batch's axis."""
