"""A captured model: its traces for each shape of microbatch, and the host's work around a step."""
