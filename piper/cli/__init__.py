"""The `piper` command. Exit codes: 0 done, 1 refused or failed, 2 bad arguments, 130 interrupted."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from piper.cli import commands
from piper.cli.options import Framework
from piper.errors import PiperError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _group() -> None:
    """Programmable distributed training."""


for _command in (commands.plan, commands.simulate, commands.search, commands.run, commands.profile):
    app.command()(_command)
app.command("open")(commands.open_trace)


@app.command()
def demo(
    framework: Annotated[Framework, typer.Option(help="The model's framework.")] = Framework.torch,
    text: Annotated[
        Path | None, typer.Option(help="A file to learn from.", show_default="Python's reference")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to train.")] = 100,
    device: Annotated[str, typer.Option(help="cuda, cpu, or auto: cuda with two GPUs.")] = "auto",
    out: Annotated[Path, typer.Option(help="The folder for the trace and the pictures.")] = Path(
        "piper-demo"
    ),
) -> None:
    """Train a small transformer on two devices, and set the prediction beside the measurement."""
    from piper.cli.demo import run_demo

    run_demo(framework.value, text, steps, device, out)


def _format_warning(message: Warning | str, *where: object, **more: object) -> str:
    """Leaves out the file and the line, as no program of the user's has made the call."""
    return f"warning: {message}\n"


def main() -> None:
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        app(prog_name="piper")
    except PiperError as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
    finally:
        warnings.formatwarning = usual
