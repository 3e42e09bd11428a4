"""`piper plan`, `simulate`, `search`, `run`, `profile` and `open`."""

import dataclasses
import functools
import itertools
import os
import threading
import time
import webbrowser
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import piper
from piper.cli import hugging_face
from piper.cli.flags import Report, command
from piper.cli.hardware import HardwareOptions, cluster_summary
from piper.cli.models import ModelAndData
from piper.cli.options import STRATEGY, CommonOptions
from piper.errors import PiperError
from piper.graph import ir_of
from piper.ir.nodes import carries_data
from piper.plan import programs_of
from piper.timelines import serialize
from piper.timelines.timeline import Timeline, memory_shortage, overflow
from piper.util import io, printing
from piper.util.limits import check_devices
from piper.util.progress import is_first_rank

_TRACES, _TIMELINES = (".pftrace", ".pftrace.gz"), (".json", ".json.gz")
_CHARTS, _PICTURES = (".svg", ".pdf", ".png", ".txt"), (".svg", ".pdf", ".png", ".dot")

Device = Annotated[str, typer.Option(help="cuda, cpu, or auto: cuda if there is a GPU.")]
Compiles = Annotated[
    bool, typer.Option("--compile-kernels", help="Compile PyTorch's kernels with Inductor.")
]
Shares = Annotated[
    bool,
    typer.Option("--share-gpus", help="Let several devices share a GPU. Times then mean nothing."),
]
Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        help="A .pftrace, a chart (.svg, .pdf, .png, .txt) or a timeline (.json, .json.gz). Repeatable."
    ),
]


@command
def plan(
    options: CommonOptions,
    hardware: HardwareOptions,
    instructions: Annotated[
        bool, typer.Option("--instructions", help="List each device's instructions.")
    ] = False,
    out: Annotated[
        list[Path] | None, typer.Option(help="The DAG as .svg, .pdf, .png or .dot. Repeatable.")
    ] = None,
    overview: Annotated[
        bool | None,
        typer.Option(help="Draw all microbatches in one box. By default, if the DAG is wide."),
    ] = None,
) -> Report:
    """Compile and verify a strategy, and say whether it fits."""
    _check_outputs(out, _PICTURES)
    if overview is not None and not out:
        raise typer.BadParameter("it goes with --out.", param_hint="--overview")
    graph, costs, about = _set_up(options, hardware)
    # With no hardware in view, the plan is the one that `piper run` would launch.
    target = costs if options.is_hugging_face or hardware != HardwareOptions() else None
    directive = options.directive(graph, target)
    compiled, strategy = piper.compile(graph, directive, target, options.limit), repr(directive)
    rows, programs = [["on", "instructions", "kernels", "messages"]], []
    for program in programs_of(compiled):
        own = {program.devices, *program.meshes}
        nodes = [node for node in compiled.graph.nodes if own.intersection(node.meshes)]
        messages = sum(map(carries_data, nodes))
        counts = [len(program.instructions), len(nodes) - messages, messages]
        rows.append([printing.devices(program.devices), *(f"{count:,}" for count in counts)])
        programs.append({"devices": program.devices, **dict(zip(rows[0][1:], counts, strict=True))})
        if instructions:
            programs[-1]["listing"] = list(map(str, program.instructions))
    short = strategy.replace(repr(costs), "costs")  # those of --balance would fill many lines
    options.say(f"{short}\n\n{repr(compiled)[1:-1]}, verified")
    options.say(compiled if instructions else printing.table(rows))
    about |= _brief_prediction(options, compiled, costs, about["costs"])
    pictures = [
        piper.viz.to_graphviz(compiled.graph, path, overview=overview) for path in out or ()
    ]
    written = _announce(options, pictures)
    report = {"strategy": strategy, "devices": compiled.devices, "nodes": len(compiled.graph.nodes)}
    return report | about | {"programs": programs, "files": written}


def _brief_prediction(
    options: CommonOptions, compiled: "piper.Plan", costs: "piper.costs.Costs", name: str
) -> Report:
    """Prints a plan's main figures, or why it has none: a plan stands without them."""
    from piper.viz.labelled import headline

    try:
        timeline = piper.simulate(compiled, costs)
        text = f"predicted for {name}: {headline(timeline)}\n{memory_shortage(timeline)}"
    except PiperError as error:
        options.say(f"\nThere is no prediction for {name}: {error}")
        return {"no_prediction": str(error)}
    options.say(f"\n{text.rstrip()}")
    return _main_figures(timeline) | {"peak_memory": timeline.peak_memory}


@command
def simulate(options: CommonOptions, hardware: HardwareOptions, out: Outputs = None) -> Report:
    """Predict a step, with no GPU and no worker."""
    _check_outputs(out, (*_TRACES, *_CHARTS, *_TIMELINES))
    graph, costs, about = _set_up(options, hardware)
    timeline = piper.simulate(options.compile(graph, costs), costs)
    shown = {f"predicted for {about['costs']}": timeline}
    _show(options, shown, timeline)
    return _figures(timeline) | about | {"files": _write(options, out, shown, timeline)}


@functools.partial(command, hidden=STRATEGY)
def search(
    options: CommonOptions,
    hardware: HardwareOptions,
    devices: Annotated[int, typer.Option(min=1, help="How many devices to use.")] = 8,
    seconds: Annotated[float, typer.Option(help="How long to search, once something fits.")] = 60,
    out: Annotated[
        list[Path] | None,
        typer.Option(help="The fastest as .py, or the plot as .svg, .pdf or .png. Repeatable."),
    ] = None,
) -> Report:
    """Find the fastest strategy that fits."""
    _check_outputs(out, (".py", ".svg", ".pdf", ".png"))
    check_devices(devices)
    graph, costs, about = _set_up(options, hardware, multiple=4 * devices)
    candidates = piper.search(
        graph, devices, costs, options.limit, seconds=seconds, over=options.over or "LAYER"
    )
    options.say(f"{candidates}\n\n{candidates[0]}\n\n{candidates[0].timeline.findings}")
    written = [
        io.write(path, f"{candidates[0]}\n".encode())
        if path.suffix.lower() == ".py"
        else piper.viz.plot(candidates).save(path)
        for path in out or ()
    ]
    listed = [
        {"name": each.name, **_main_figures(each.timeline)}
        | {"step_time": each.step_time, "peak_memory": each.peak_memory, "python": str(each)}
        for each in candidates
    ]
    return about | {
        "candidates": listed,
        "too_large": len(candidates.too_large),
        "ruled_out": candidates.ruled_out,
        "finished": candidates.finished,
        "files": _announce(options, written),
    }


@command
def run(
    options: CommonOptions,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to train, at most.")] = 10,
    device: Device = "auto",
    compile_kernels: Compiles = False,
    share_gpus: Shares = False,
    save: Annotated[Path | None, typer.Option(help="A folder for a checkpoint at the end.")] = None,
) -> Report:
    """Train a model, and print each step's loss."""
    model, records = options.load_model(trains=True), list[Report]()
    compiled = options.compile(model.graph)
    with piper.launch(
        compiled, device, compile_kernels=compile_kernels, share_gpus=share_gpus
    ) as running:
        for batch in itertools.islice(_batches(model), steps):
            start = time.perf_counter()
            result = running.step(batch)
            seconds = time.perf_counter() - start
            figures = {name: getattr(result, name) for name in ("loss", "grad_norm", "skipped")}
            records.append(figures | {"aux": _as_json(result.aux), "seconds": seconds})
            note = "  skipped" if result.skipped else ""
            options.say(
                f"step {len(records):>{len(str(steps))}}  loss {result.loss:.4f}  gradient norm "
                f"{result.grad_norm:.3f}  {printing.duration(seconds)}{note}"
            )
        if len(records) < steps and is_first_rank():
            ended = printing.count(len(records), "step")
            typer.echo(f"The model's batches ran out after {ended} of {steps}.", err=True)
        if save:
            running.save(save)
    return {
        "device": running.device,
        "steps": records,
        "files": _announce(options, [save] if save else []),
    }


@command
def profile(
    options: CommonOptions,
    steps: Annotated[
        int, typer.Option(min=1, help="How many steps to calibrate on, and to record.")
    ] = 5,
    device: Device = "auto",
    compile_kernels: Compiles = False,
    share_gpus: Shares = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Record each kernel too.")] = False,
    out: Outputs = None,
    save_costs: Annotated[Path | None, typer.Option(help="A file for the measured costs.")] = None,
) -> Report:
    """Calibrate, predict, and set the median of some recorded steps beside the prediction."""
    _check_outputs(out, (*_TRACES, *_CHARTS, *_TIMELINES))
    model = options.load_model(trains=True)
    compiled = options.compile(model.graph)
    with piper.launch(
        compiled, device, compile_kernels=compile_kernels, share_gpus=share_gpus
    ) as running:
        costs = running.calibrate(steps)
        results = [
            running.step(batch, profile="kernels" if kernels else True)
            for batch in itertools.islice(_batches(model), steps)
        ]
    if not is_first_rank():
        return {}
    recorded = sorted(filter(None, (each.timeline for each in results)), key=lambda t: t.step_time)
    comparison = piper.compare(piper.simulate(compiled, costs), recorded[len(recorded) // 2])
    _show(options, comparison, comparison.actual)
    options.say(f"\n{comparison}")
    written = _write(options, out, comparison, comparison.actual)
    written += _announce(options, [costs.save(save_costs)] if save_costs else [])
    sides = {"predicted": _figures(comparison.predicted), "actual": _figures(comparison.actual)}
    return {"device": running.device, "error": comparison.error, **sides, "files": written}


def open_trace(
    file: Annotated[Path, typer.Argument(help="A trace, Piper's or torch's, or a saved timeline.")],
    browser: Annotated[bool, typer.Option(help="Open the link, besides printing it.")] = True,
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="Perfetto reads only from 9001; forward another to it."
        ),
    ] = 9001,
) -> None:
    """Show a file in Perfetto. Serves only that file, on loopback, until it has been fetched."""
    from piper.viz import labelled
    from piper.viz.perfetto import handover, traces

    try:
        data, name = file.read_bytes(), file.name
    except OSError as error:
        raise PiperError(f"{file} cannot be read: {error.strerror}.") from error
    if name.lower().endswith(_TIMELINES):
        contents = io.read_json(file)
        if isinstance(contents, dict) and "format" in contents:
            timeline = Timeline(serialize.from_json(contents, file))
            data = traces.encoded(labelled.flattened(timeline))
            name += ".pftrace"
    elif not data.startswith((b"\n", b"\x1f\x8b")):  # a packet's tag, or gzip's
        raise PiperError(f"{file} is no trace.\nGive a .pftrace, .json or .json.gz file.")
    with handover.serving(data, name, port) as server:
        print(f"Waiting for a browser to open\n{server.link}", flush=True)
        if browser:  # some browsers return only when they are closed
            os.environ.pop("TERM", None)  # or one that runs in the terminal would be chosen
            threading.Thread(target=webbrowser.open, args=[server.link], daemon=True).start()
        server.wait()


def _batches(model: ModelAndData) -> Iterator[Any]:
    """Returns the model's batches, or its example batch over and over."""
    if model.batches is None:
        captured: Any = ir_of(model.graph).model
        return itertools.repeat(captured.given_example.given.build())
    batches = iter(model.batches)
    for first in batches:
        return itertools.chain([first], batches)
    raise PiperError("The model's function returned no batches.")


def _as_json(aux: Any) -> Any:
    """Returns a loss's `aux` with lists and numbers in the place of its arrays."""
    if isinstance(aux, Mapping):
        return {str(name): _as_json(value) for name, value in aux.items()}
    if isinstance(aux, list | tuple):
        return list(map(_as_json, aux))
    if dataclasses.is_dataclass(aux):
        return _as_json({field.name: getattr(aux, field.name) for field in dataclasses.fields(aux)})
    return aux.tolist() if hasattr(aux, "tolist") else aux


def _set_up(
    options: CommonOptions, hardware: HardwareOptions, multiple: int = 1
) -> tuple["piper.Graph", "piper.costs.Costs", Report]:
    """Returns the graph and the costs to predict with, and tells what the flags' defaults came to."""
    costs = hardware.chosen(options.model)
    graph, about = options.load_model(trains=False, multiple=multiple).graph, {}
    if options.is_hugging_face:
        about["model"] = hugging_face.summary(graph)
    if isinstance(costs, piper.costs.Roofline):
        about["cluster"] = cluster_summary(costs.cluster)
    if about:
        options.say(
            printing.table([name.capitalize(), text] for name, text in about.items()) + "\n"
        )
    return graph, costs, about | {"costs": hardware.name(options.model)}


def _check_outputs(paths: Sequence[Path] | None, suffixes: tuple[str, ...]) -> None:
    """Refuses a file name of another kind now, so that the work is not lost at the end."""
    for path in paths or ():
        if not path.name.lower().endswith(suffixes):
            wanted = f"{path.name} must end in one of {', '.join(suffixes)}."
            raise typer.BadParameter(wanted, param_hint="--out")


def _show(options: CommonOptions, shown: Any, timeline: "piper.Timeline") -> None:
    if not options.json:
        options.say(f"{piper.viz.chart(shown)}\n\n{timeline.findings}")


def _write(
    options: CommonOptions, paths: Sequence[Path] | None, shown: Any, timeline: "piper.Timeline"
) -> list[str]:
    def write(path: Path) -> Path:
        if path.name.lower().endswith(_TRACES):
            return piper.viz.to_perfetto(shown, path)
        is_timeline = path.name.lower().endswith(_TIMELINES)
        return timeline.save(path) if is_timeline else piper.viz.chart(shown).save(path)

    return _announce(options, list(map(write, paths or ())))


def _announce(options: CommonOptions, paths: Sequence[Path]) -> list[str]:
    """Tells which files were written, and returns their names for the report."""
    for path in paths:
        options.say(f"Wrote {path}")
    return list(map(str, paths))


def _main_figures(timeline: "piper.Timeline") -> Report:
    names = ("step_time", "tokens_per_second", "mfu", "memory_left")
    fits = None if timeline.memory_left is None else not overflow(timeline)
    return {name: getattr(timeline, name) for name in names} | {"fits": fits}


def _figures(timeline: "piper.Timeline") -> Report:
    names = ("bubble", "span_bubble", "idle", "slowest_device", "peak_memory")
    overlaps = {kind: each._asdict() for kind, each in timeline.communication.items()}
    more = {name: getattr(timeline, name) for name in names} | {"communication": overlaps}
    findings = timeline.findings
    more |= {"findings": list(map(dataclasses.asdict, findings)), "breakdown": findings.breakdown}
    return _main_figures(timeline) | more
