"""The control plane: worker processes, the ranks of a job, and the requests between them."""
