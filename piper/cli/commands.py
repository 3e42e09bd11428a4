"""`piper plan`, `simulate`, `search`, `run`, `profile` and `open`."""

import functools
import itertools
import os
import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import piper
from piper.cli.models import ModelAndData
from piper.cli.options import STRATEGY, CommonOptions, Report, command
from piper.errors import PiperError
from piper.graph import ir_of
from piper.plan import programs_of
from piper.timelines import serialize
from piper.timelines.timeline import Timeline
from piper.util import io, printing
from piper.util.limits import check_devices
from piper.util.progress import is_first_rank

_TRACES, _TIMELINES = (".pftrace", ".pftrace.gz"), (".json", ".json.gz")
_CHARTS, _PICTURES = (".svg", ".pdf", ".png", ".txt"), (".svg", ".pdf", ".png", ".dot")

Device = Annotated[str, typer.Option(help="cuda, cpu, or auto: cuda if there is a GPU.")]
Compiles = Annotated[bool, typer.Option("--compile-kernels", help="Have Inductor compile them.")]
Shares = Annotated[
    bool,
    typer.Option("--share-gpus", help="Let several devices share a GPU. Times then mean nothing."),
]
Costs = Annotated[
    str | None,
    typer.Option(
        help="h100, a100, seconds per layer as F,BI,BW, or a file from profile --save-costs.",
        show_default="h100, or 1,1,1 for synthetic",
    ),
]
Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        help="A .pftrace, a chart (.svg, .pdf, .png, .txt) or a timeline (.json, .json.gz). Repeatable."
    ),
]


@command
def plan(
    setting: CommonOptions,
    instructions: Annotated[bool, typer.Option("--instructions", help="List them.")] = False,
    out: Annotated[
        list[Path] | None, typer.Option(help="The DAG as .svg, .pdf, .png or .dot. Repeatable.")
    ] = None,
) -> Report:
    """Compile and verify a strategy."""
    _check_outputs(out, _PICTURES)
    graph = setting.subject(trains=False).graph
    directive = setting.directive(graph)
    compiled, strategy = piper.compile(graph, directive, None, setting.limit), repr(directive)
    rows, programs = [["on", "instructions", "kernels", "messages"]], []
    for program in programs_of(compiled):
        nodes = [node for node in compiled.graph.nodes if program.devices in node.meshes]
        messages = sum(node.communicates for node in nodes)
        counts = [len(program.instructions), len(nodes) - messages, messages]
        rows.append([printing.devices(program.devices), *(f"{count:,}" for count in counts)])
        programs.append({"devices": program.devices, **dict(zip(rows[0][1:], counts, strict=True))})
        programs[-1] |= {"listing": list(map(str, program.instructions))} if instructions else {}
    setting.say(f"{strategy}\n\n{repr(compiled)[1:-1]}, verified")
    setting.say(compiled if instructions else printing.table(rows))
    written = _told(setting, [piper.viz.to_graphviz(compiled.graph, path) for path in out or ()])
    report = {"strategy": strategy, "devices": compiled.devices, "nodes": len(compiled.graph.nodes)}
    return report | {"programs": programs, "files": written}


@command
def simulate(
    setting: CommonOptions,
    costs: Costs = None,
    out: Outputs = None,
) -> Report:
    """Predict a step, with no GPU and no worker."""
    _check_outputs(out, (*_TRACES, *_CHARTS, *_TIMELINES))
    chosen = _costs(named := costs or ("1,1,1" if setting.model == "synthetic" else "h100"))
    timeline = piper.simulate(setting.compile(setting.subject(trains=False).graph, chosen), chosen)
    shown = {f"predicted for {named}": timeline}
    _show(setting, shown, timeline)
    return _figures(timeline) | {"costs": named, "files": _write(setting, out, shown, timeline)}


@functools.partial(command, hidden=STRATEGY)
def search(
    setting: CommonOptions,
    devices: Annotated[int, typer.Option(min=1, help="How many to use.")] = 8,
    costs: Annotated[
        str, typer.Option(help="h100, a100, or a file from profile --save-costs.")
    ] = "h100",
    seconds: Annotated[float, typer.Option(help="How long to search at most.")] = 60,
    out: Annotated[
        list[Path] | None,
        typer.Option(help="The fastest as .py, or the plot as .svg, .pdf or .png. Repeatable."),
    ] = None,
) -> Report:
    """Find the fastest strategy that fits."""
    _check_outputs(out, (".py", ".svg", ".pdf", ".png"))
    check_devices(devices)
    chosen, graph = _costs(costs), setting.subject(False, 4 * devices).graph
    found = piper.search(
        graph, devices, chosen, setting.limit, seconds=seconds, over=setting.over or "LAYER"
    )
    setting.say(f"{found}\n\n{found[0]}")
    written = [
        io.write(path, f"{found[0]}\n".encode())
        if path.suffix.lower() == ".py"
        else piper.viz.plot(found).save(path)
        for path in out or ()
    ]
    names = ("name", "step_time", "peak_memory")
    listed = [
        {name: getattr(each, name) for name in names} | {"python": str(each)} for each in found
    ]
    return {"candidates": listed, "finished": found.finished, "files": _told(setting, written)}


@command
def run(
    setting: CommonOptions,
    steps: Annotated[int, typer.Option(min=1, help="At most so many.")] = 10,
    device: Device = "auto",
    compile_kernels: Compiles = False,
    share_gpus: Shares = False,
    save: Annotated[Path | None, typer.Option(help="A folder for a checkpoint at the end.")] = None,
) -> Report:
    """Train."""
    subject, done = setting.subject(trains=True), list[Report]()
    compiled = setting.compile(subject.graph)
    with piper.launch(
        compiled, device, compile_kernels=compile_kernels, share_gpus=share_gpus
    ) as running:
        for batch in itertools.islice(_batches(subject), steps):
            start, result = time.perf_counter(), running.step(batch)
            seconds = time.perf_counter() - start
            done.append({name: getattr(result, name) for name in ("loss", "grad_norm", "skipped")})
            done[-1]["seconds"] = seconds
            setting.say(
                f"step {len(done):>{len(str(steps))}}  loss {result.loss:.4f}  gradient norm "
                f"{result.grad_norm:.3f}  {printing.duration(seconds)}{'  skipped' * result.skipped}"
            )
        if save:
            running.save(save)
    return {
        "device": running.device,
        "steps": done,
        "files": _told(setting, [save] if save else []),
    }


@command
def profile(
    setting: CommonOptions,
    steps: Annotated[int, typer.Option(min=1, help="To calibrate on, and to record.")] = 5,
    device: Device = "auto",
    compile_kernels: Compiles = False,
    share_gpus: Shares = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Record each kernel too.")] = False,
    out: Outputs = None,
    save_costs: Annotated[Path | None, typer.Option(help="A file for the measured costs.")] = None,
) -> Report:
    """Calibrate, predict, and set the median of some recorded steps beside the prediction."""
    _check_outputs(out, (*_TRACES, *_CHARTS, *_TIMELINES))
    subject = setting.subject(trains=True)
    compiled = setting.compile(subject.graph)
    with piper.launch(
        compiled, device, compile_kernels=compile_kernels, share_gpus=share_gpus
    ) as running:
        costs = running.calibrate(steps)
        results = [
            running.step(batch, profile="kernels" if kernels else True)
            for batch in itertools.islice(_batches(subject), steps)
        ]
    if not is_first_rank():
        return {}
    recorded = sorted(filter(None, (each.timeline for each in results)), key=lambda t: t.step_time)
    both = piper.compare(piper.simulate(compiled, costs), recorded[len(recorded) // 2])
    _show(setting, both, both.actual)
    setting.say(f"\n{both}")
    written = _write(setting, out, both, both.actual)
    written += _told(setting, [costs.save(save_costs)] if save_costs else [])
    sides = {"predicted": _figures(both.predicted), "actual": _figures(both.actual)}
    return {"device": running.device, "error": both.error, **sides, "files": written}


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
    with handover.offering(data, name, port) as offer:
        print(f"Waiting for a browser to open\n{offer.link}", flush=True)
        if browser:  # some browsers return only when they are closed
            os.environ.pop("TERM", None)  # or one that runs in the terminal would be chosen
            threading.Thread(target=webbrowser.open, args=[offer.link], daemon=True).start()
        offer.wait()


def _batches(subject: ModelAndData) -> Iterator[Any]:
    if subject.batches is None:
        model: Any = ir_of(subject.graph).model
        return itertools.repeat(model.example.given.build())
    batches = iter(subject.batches)
    for first in batches:
        return itertools.chain([first], batches)
    raise PiperError("The model's function returned no batches.")


def _costs(named: str) -> "piper.costs.Costs":
    if named.lower() in ("a100", "h100"):
        return piper.costs.Roofline(getattr(piper.costs.Cluster, named.lower())())
    if os.path.isfile(named):
        return piper.costs.Measured.load(named)
    try:
        forward, inputs, weights = map(float, named.split(","))
    except ValueError:
        wanted = f"{named!r} is neither h100, a100, three numbers such as 1,1,1, nor a file."
        raise typer.BadParameter(wanted, param_hint="--costs") from None
    return piper.costs.Fixed(forward, inputs, weights)


def _check_outputs(paths: Sequence[Path] | None, suffixes: tuple[str, ...]) -> None:
    """Before the work, which would else be lost."""
    for path in paths or ():
        if not path.name.lower().endswith(suffixes):
            wanted = f"{path.name} must end in one of {', '.join(suffixes)}."
            raise typer.BadParameter(wanted, param_hint="--out")


def _show(setting: CommonOptions, shown: Any, timeline: "piper.Timeline") -> None:
    from piper.viz.labelled import diagnosis

    if not setting.json:
        setting.say(f"{piper.viz.chart(shown)}\n\n{diagnosis(timeline)}")


def _write(
    setting: CommonOptions, paths: Sequence[Path] | None, shown: Any, timeline: "piper.Timeline"
) -> list[str]:
    def write(path: Path) -> Path:
        if path.name.lower().endswith(_TRACES):
            return piper.viz.to_perfetto(shown, path)
        is_timeline = path.name.lower().endswith(_TIMELINES)
        return timeline.save(path) if is_timeline else piper.viz.chart(shown).save(path)

    return _told(setting, list(map(write, paths or ())))


def _told(setting: CommonOptions, paths: Sequence[Path]) -> list[str]:
    for path in paths:
        setting.say(f"Wrote {path}")
    return list(map(str, paths))


def _figures(timeline: "piper.Timeline") -> Report:
    names = ("step_time", "bubble", "span_bubble", "mfu", "idle", "slowest_device", "peak_memory")
    overlaps = {kind: each._asdict() for kind, each in timeline.communication.items()}
    return {name: getattr(timeline, name) for name in names} | {"communication": overlaps}
