"""Frontends turn a framework's model into operations and kernels; Piper does the rest.

These names are what a frontend is written with. `docs/frontends.md` describes the protocol.
"""

from piper.frontends.protocol import Code, Frontend, Kernels, Part, Plain, Segment, Trainer
from piper.frontends.state.shard_spec import Piece, Portion
from piper.frontends.state.state_dict import Holding, Keeper, OptimizerState
from piper.frontends.tape import Operation, Tape
from piper.frontends.util.arrays import array_of, as_tensor
from piper.frontends.util.patterns import match_tags
from piper.frontends.util.trees import Tree
from piper.ir.regions import Array, Division, Effort, Footprint, Weight
from piper.ir.tags import Numbering, Tags, recording

__all__ = [
    "Array", "Code", "Division", "Effort", "Footprint", "Frontend", "Holding", "Keeper", "Kernels",
    "Numbering", "Operation", "OptimizerState", "Part", "Piece", "Plain", "Portion", "Segment", "Tags",
    "Tape", "Trainer", "Tree", "Weight", "array_of", "as_tensor", "match_tags", "recording",
]  # fmt: skip
