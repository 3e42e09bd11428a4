"""Piper: programmable distributed training.

Names load when they are first used, so `import piper` imports neither torch nor jax.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from piper import costs, errors, frontends, schedules, viz
    from piper.autotune.local_search import search
    from piper.autotune.results import Candidate, Candidates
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
    from piper.directives.json.reading import load_strategy
    from piper.directives.json.writing import save_strategy
    from piper.errors import PiperError
    from piper.frontends.api import capture, compose, part
    from piper.frontends.experts import experts
    from piper.frontends.jax.context import rng, training, update_state
    from piper.graph import Graph
    from piper.ir.codecs import Codec
    from piper.ir.nodes import Edge, Node, Selection
    from piper.ir.regions import Array
    from piper.ir.selectors import Selector, where
    from piper.ir.tags import annotate
    from piper.passes.ordering import together
    from piper.plan import Plan, compile
    from piper.recipes import recipe
    from piper.runtime.checkpoint.loading import Loaded, load_checkpoint
    from piper.runtime.driver.launch import launch
    from piper.runtime.driver.run import Evaluation, Run, StepResult
    from piper.simulation.memory import Memory
    from piper.synthetic_model import synthetic
    from piper.testing import Check, check
    from piper.timelines.comparison import Comparison, compare
    from piper.timelines.simulator import simulate
    from piper.timelines.timeline import Event, Timeline

__version__ = "0.1.0"

_SUBMODULES = ("costs", "errors", "frontends", "schedules", "viz")
_HOMES = {
    "testing": ("Check", "check"),
    "ir.codecs": ("Codec",),
    "timelines.comparison": ("Comparison", "compare"),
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
    "recipes": ("recipe",),
    "errors": ("PiperError",),
    "directives.json.reading": ("load_strategy",),
    "directives.json.writing": ("save_strategy",),
    "frontends.api": ("capture", "compose", "part"),
    "frontends.experts": ("experts",),
    "frontends.jax.context": ("rng", "training", "update_state"),
    "graph": ("Graph",),
    "simulation.memory": ("Memory",),
    "ir.nodes": ("Edge", "Node", "Selection"),
    "passes.ordering": ("together",),
    "plan": ("Plan", "compile"),
    "runtime.driver.launch": ("launch",),
    "runtime.driver.run": ("Evaluation", "Run", "StepResult"),
    "runtime.checkpoint.loading": ("Loaded", "load_checkpoint"),
    "autotune.local_search": ("search",),
    "autotune.results": ("Candidate", "Candidates"),
    "ir.selectors": ("Selector", "where"),
    "timelines.simulator": ("simulate",),
    "synthetic_model": ("synthetic",),
    "ir.tags": ("annotate",),
    "timelines.timeline": ("Event", "Timeline"),
    "ir.regions": ("Array",),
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
