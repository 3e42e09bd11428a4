"""Piper: programmable distributed training.

Names load when they are first used, so `import piper` imports neither torch nor jax.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from piper import costs, errors, frontends, schedules, viz
    from piper.checking import Check, check
    from piper.codecs import Codec
    from piper.comparison import Comparison, compare
    from piper.directives.base import Directive, chain, directive
    from piper.directives.basic import (
        order,
        place,
        recompute,
        replicate,
        shard,
        shard_tensor,
        split,
        stages,
        stream,
    )
    from piper.directives.recipes import recipe
    from piper.errors import PiperError
    from piper.files.reading import load_strategy
    from piper.files.writing import save_strategy
    from piper.frontends.capturing import capture, compose, part
    from piper.frontends.experts import experts
    from piper.frontends.jax.context import rng, training, update_state
    from piper.graph import Graph
    from piper.memory import Memory
    from piper.nodes import Edge, Node, Selection
    from piper.ordering import together
    from piper.plan import Plan, compile
    from piper.runtime.launching import launch
    from piper.runtime.run import Evaluation, Run, StepResult
    from piper.runtime.storage.loading import Loaded, load_checkpoint
    from piper.searching.climbing import search
    from piper.searching.results import Candidate, Candidates
    from piper.selectors import Selector, where
    from piper.simulator import simulate
    from piper.synthesis import synthetic
    from piper.tags import annotate
    from piper.timeline import Event, Timeline
    from piper.trace import Array

__version__ = "0.1.0"

_SUBMODULES = ("costs", "errors", "frontends", "schedules", "viz")
_HOMES = {
    "checking": ("Check", "check"),
    "codecs": ("Codec",),
    "comparison": ("Comparison", "compare"),
    "directives.base": ("Directive", "chain", "directive"),
    "directives.basic": (
        "order",
        "place",
        "recompute",
        "replicate",
        "shard",
        "shard_tensor",
        "split",
        "stages",
        "stream",
    ),
    "directives.recipes": ("recipe",),
    "errors": ("PiperError",),
    "files.reading": ("load_strategy",),
    "files.writing": ("save_strategy",),
    "frontends.capturing": ("capture", "compose", "part"),
    "frontends.experts": ("experts",),
    "frontends.jax.context": ("rng", "training", "update_state"),
    "graph": ("Graph",),
    "memory": ("Memory",),
    "nodes": ("Edge", "Node", "Selection"),
    "ordering": ("together",),
    "plan": ("Plan", "compile"),
    "runtime.launching": ("launch",),
    "runtime.run": ("Evaluation", "Run", "StepResult"),
    "runtime.storage.loading": ("Loaded", "load_checkpoint"),
    "searching.climbing": ("search",),
    "searching.results": ("Candidate", "Candidates"),
    "selectors": ("Selector", "where"),
    "simulator": ("simulate",),
    "synthesis": ("synthetic",),
    "tags": ("annotate",),
    "timeline": ("Event", "Timeline"),
    "trace": ("Array",),
}

__all__ = [
    "Array", "Candidate", "Candidates", "Check", "Codec", "Comparison", "Directive", "Edge",
    "Evaluation", "Event", "Graph", "Loaded", "Memory", "Node", "PiperError", "Plan", "Run",
    "Selection", "Selector", "StepResult", "Timeline", "annotate", "capture", "chain", "check",
    "compare", "compile", "compose", "costs", "directive", "errors", "experts", "frontends",
    "launch", "load_checkpoint", "load_strategy", "order", "part", "place", "recipe", "recompute",
    "replicate", "rng", "save_strategy", "schedules", "search", "shard", "shard_tensor", "simulate",
    "split", "stages", "stream", "synthetic", "together", "training", "update_state", "viz",
    "where",
]  # fmt: skip

if os.path.isfile(os.path.join(os.path.dirname(__file__), "runtime")):
    raise ImportError(
        "Piper is imported from a checkout without symbolic links, in which piper/runtime is a file.\n"
        "Install it with `pip install .`, not as editable, or clone it with core.symlinks=true."
    )


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"piper.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"piper.{module}"), name)
        raise AttributeError(f"module 'piper' has no attribute {name!r}")
