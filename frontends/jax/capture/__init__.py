"""From a loss function, through its jaxpr, to a tape."""
