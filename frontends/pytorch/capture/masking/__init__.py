"""Records boolean indexing with masks, so that no shape depends on the data.

`x[mask]` becomes all of `x`, with the mask beside it. Work on it is done at every position, and the mask is
applied where the positions are reduced or written back.
"""
