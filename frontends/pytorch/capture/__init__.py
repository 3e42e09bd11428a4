"""From a module and its loss, through `torch.export`, to a tape."""
