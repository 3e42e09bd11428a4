"""Records what a release offers and what it stores, for `tests/released` to hold later versions to.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python -m support.releases tests/released/NAME

This file uses only public names, so that it runs on every release.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import torch
import typer

import piper
import piper.cli
from piper import chain, place, replicate, schedules, split, stages, where

PACKAGES = ("piper", "piper.costs", "piper.frontends", "piper.schedules", "piper.viz")
BUILT_IN_TRANSFORMER = {
    "piper.frontends.shapes": ("MOE_1B", "MOE_9B", "Shape"),
    "piper.frontends.pytorch.transformer": ("Transformer", "loss"),
    "piper.frontends.jax.transformer": ("init", "loss"),
}
CONSTRUCTED_BY_USERS = {
    *("Array", "Cluster", "Connection", "Device", "Effort", "Fixed", "Footprint", "Operation"),
    *("Replay", "Roofline", "Shape", "Transformer"),
}
EXTRA = {"epoch": 3, "files": ("a", "b")}


def public_objects():
    errors = [name for name in vars(piper.errors) if name.endswith("Error")]
    exported = {path: importlib.import_module(path).__all__ for path in PACKAGES}
    for path, names in (exported | BUILT_IN_TRANSFORMER | {"piper.errors": errors}).items():
        module = importlib.import_module(path)
        yield from ((f"{path}.{name}", getattr(module, name)) for name in names)


def parameters(function):
    """As in a `def`, without types, and with `=` after each parameter that has a default."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any("*" in each for each in written):
            written.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        written.append(
            stars + parameter.name + ("" if parameter.default is parameter.empty else "=")
        )
    return written


def own_members(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("piper"):
            names = {*vars(base), *vars(base).get("__annotations__", ())}
            yield from (name for name in names if not name.startswith("_"))


def surface():
    """Every public name with its parameters, which is None for what users do not call."""
    names = {}
    for path, thing in public_objects():
        is_called = inspect.isfunction(thing) or path.rpartition(".")[2] in CONSTRUCTED_BY_USERS
        names[path] = parameters(thing) if is_called else None
        for name in own_members(thing) if inspect.isclass(thing) else ():
            member = getattr(thing, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            names[f"{path}.{name}"] = parameters(member) if is_method else None
    for name, command in typer.main.get_command(piper.cli.app).commands.items():
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        names |= {f"piper {name} {flag}": None for flag in flags if flag.startswith("-")}
    return names


def write_surface(path):
    lines = (
        name if taken is None else f"{name}({', '.join(taken)})"
        for name, taken in surface().items()
    )
    path.write_text("\n".join(sorted(lines)) + "\n")


def read_surface(path):
    names = {}
    for line in path.read_text().splitlines():
        name, is_called, taken = line.removesuffix(")").partition("(")
        names[name] = [each for each in taken.split(", ") if each] if is_called else None
    return names


def captured(framework):
    """A model of two layers, and its batch."""
    first, second, x, y = np.random.default_rng(0).normal(size=(4, 8, 8)).astype(np.float32) / 2
    xp = torch if framework == "torch" else jnp

    def loss(weights, batch):
        hidden = batch["x"]
        for name in ("first", "second"):
            with piper.annotate("LAYER"):
                hidden = xp.tanh(hidden @ weights[name])
        return xp.square(hidden - batch["y"]).mean()

    model = {"first": xp.asarray(first), "second": xp.asarray(second)}
    batch = {"x": xp.asarray(x), "y": xp.asarray(y)}
    if framework == "torch":
        model = torch.nn.ParameterDict(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    else:
        optimizer = optax.adamw(optax.linear_schedule(0.01, 0.001, 10))
    return piper.capture(loss, model, batch, optimizer=optimizer), batch


def placement():
    return chain(
        place(where(PP=0), on=[0, 2]),
        place(where(PP=1), on=[1, 3]),
        replicate(where(), zero=3),
        split(2),
    )


def planned(graph, strategy):
    return piper.compile(graph, chain(stages(2, over="LAYER"), strategy, schedules.one_f_one_b()))


def record(folder):
    folder.mkdir(parents=True)
    write_surface(folder / "surface.txt")
    piper.save_strategy(placement(), folder / "strategy.json")
    for framework in ("torch", "jax"):
        graph, batch = captured(framework)
        plan, stored = planned(graph, placement()), folder / framework
        with piper.launch(plan, device="cpu") as run:
            costs = run.calibrate()
            run.step(batch)
            timeline = run.step(batch, profile=True).timeline
            run.save(stored / "checkpoint", extra=EXTRA)
            losses = [run.step(batch).loss for _ in range(3)]
        costs.save(stored / "costs.json")
        timeline.save(stored / "timeline.json.gz")
        facts = {
            "losses after the checkpoint": losses,
            "events": len(timeline.events),
            "step time": timeline.step_time,
            "predicted step time": piper.simulate(plan, costs).step_time,
        }
        (stored / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
