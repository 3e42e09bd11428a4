"""Random models, losses and strategies, each judged against the plain step on the whole batch.

    PYTHONPATH=tests python -m support.fuzz 0 400         # the models of seeds 0 to 399
    PYTHONPATH=tests python -m support.fuzz 17 1 --show   # one model's source, and all of its cases

A seed gives one `Program`: the source of a model and a loss. A case is that under one strategy.
"""
