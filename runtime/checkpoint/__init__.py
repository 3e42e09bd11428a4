"""A run's state apart from any strategy, and the files that hold it.

A checkpoint is safetensors files and a JSON manifest. The format of `torch.distributed.checkpoint` is
read, but not written: it pickles its metadata and every value that is not a tensor, so loading it can run
code. It also speaks of torch's state dicts and DTensors, whereas the state here may be JAX's, or flat
shards of a bucket.
"""
