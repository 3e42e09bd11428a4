"""Decides whether the microbatches of a batch give the whole batch's result.

A frontend describes its operations as `steps`. `propagation` walks the whole batch's steps and gives
every value one of the `kinds`, which says how a microbatch's value relates to the whole's. A microbatch's
own trace only tells which sizes and numbers depend on the batch's length (`pairing`). The `verdict` is
read off the kinds of the results.
"""
