"""`piper demo`: the whole system, on a small byte-level language model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import piper
from piper.cli.models import transformer
from piper.errors import PiperError
from piper.frontends.shapes import Shape
from piper.util import printing
from piper.viz.graphviz.pictures import can_render

SHAPE = Shape()
ROWS = 16


def read_text(path: Path | None) -> bytes:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise PiperError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) <= SHAPE.sequence:
        raise PiperError(
            f"{path} has {len(text)} bytes; the demo needs more than {SHAPE.sequence}."
        )
    return text


def batches(text: bytes) -> Iterator[dict[str, torch.Tensor]]:
    """Yields random windows of `text` forever, with each next byte as the target."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, SHAPE.sequence + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        rows = windows[torch.randint(len(windows), (ROWS,), generator=generator)].long()
        yield {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def run_demo(framework: str, text: Path | None, steps: int, device: str, out: Path) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    data = batches(read_text(text))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PiperError(f"Cannot make the folder {out}: {error.strerror}.") from error
    if device == "auto":
        device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"

    strategy = piper.recipe(pp=2, microbatches=4, over="LAYER")
    plan = piper.compile(transformer(SHAPE, framework, next(data)), strategy)
    console.print(
        f"A {SHAPE.layers}-layer {framework} transformer learns {text or 'the Python reference'} with"
    )
    console.print(f"{strategy}\n")

    with piper.launch(plan, device) as run:
        columns = (
            "Training on " + run.device,
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=console) as progress:
            for step in progress.track(range(1, steps + 1)):
                loss = run.step(next(data)).loss
                if step in (1, steps) or step % max(1, steps // 5) == 0:
                    console.print(f"step {step:>{len(str(steps))}}  loss {loss:.3f}")
        predicted = piper.simulate(plan, run.calibrate(steps=7))
        recorded = [run.step(next(data), profile=True).timeline for _ in range(7)]
    actual = sorted(filter(None, recorded), key=lambda timeline: timeline.step_time)[3]

    comparison = piper.compare(predicted, actual)
    trace = piper.viz.to_perfetto(comparison, out / "step.pftrace")
    picture = piper.viz.to_graphviz(plan.graph, out / ("step.svg" if can_render() else "step.dot"))
    hint = "" if can_render() else "  (for an SVG, install Graphviz or the extra 'pictures')"
    chart = piper.viz.chart(comparison)
    console.print(
        f"\n{chart}\n"
        f"\nPredicted step time  {printing.duration(predicted.step_time)}"
        f"\nMeasured step time   {printing.duration(actual.step_time)}"
        f"  (the median of 7; error {comparison.error:+.1%})"
        f"\nTrace                {trace}  (see it with: piper open {trace})"
        f"\nChart                {chart.save(out / 'chart.svg')}"
        f"\nPicture              {picture}{hint}"
    )
