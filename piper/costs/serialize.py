"""Measured costs as JSON."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from piper.costs.measured import Handover, LinearFit, Measured, Timing
from piper.errors import PiperError
from piper.util import io, json_schema
from piper.util.json_schema import AMOUNT, INDEX, TEXT, Maybe, Values

FORMAT, VERSION = "piper costs", 2

_FORM = {
    "hardware": {
        "device": json_schema.one_of("cpu", "cuda"),
        "name": TEXT,
        "sms": Maybe(INDEX),
        "gpus": Maybe(INDEX),
        "cores": AMOUNT,
        "threads": AMOUNT,
    },
    "model": TEXT,
    "kernels": Values(AMOUNT),
    "families": Values(dict.fromkeys(Timing._fields, AMOUNT)),
    "update_seconds_per_byte": (AMOUNT, AMOUNT),
    **dict.fromkeys(("dispatch", "unevenness", "jitter"), AMOUNT),
    **dict.fromkeys(("links", "network"), Values(dict.fromkeys(LinearFit._fields, AMOUNT))),
    "handovers": [Values(AMOUNT)],
    "hosts": [[INDEX]],
}


def save(costs: Measured, path: str | os.PathLike[str]) -> Path:
    own = {each.name.lstrip("_"): getattr(costs, each.name) for each in fields(costs)}
    for name in ("families", "links", "network"):
        own[name] = {key: each._asdict() for key, each in own[name].items()}
    own["handovers"] = [each._asdict() for each in costs._handovers]
    text = json.dumps({"format": FORMAT, "version": VERSION, **own}, indent=1)
    return io.write(path, text.encode())


def load(path: str | os.PathLike[str]) -> Measured:
    own = io.checked(_migrated(io.read_json(path)), path, FORMAT, VERSION)
    try:
        json_schema.check(own, _FORM)
        devices = [device for host in own["hosts"] for device in host]
        if not all(own["hosts"]) or len(set(devices)) < len(devices):
            raise ValueError("hosts has a host with no device, or a device twice")
        hardware = own["hardware"]
        return Measured(
            hardware
            | {name: max(1, hardware[name]) for name in ("cores", "threads")}
            | {"sms": hardware["sms"]},
            own["model"],
            own["kernels"],
            {key: Timing(**each) for key, each in own["families"].items()},
            tuple(own["update_seconds_per_byte"]),
            own["dispatch"],
            own["unevenness"],
            {kind: LinearFit(**each) for kind, each in own["links"].items()},
            tuple(Handover(**each) for each in own["handovers"]),
            own["jitter"],
            {kind: LinearFit(**each) for kind, each in own["network"].items()},
            tuple(map(tuple, own["hosts"])),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise PiperError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _migrated(contents: Any) -> Any:
    """Version 1 knew of one host only."""
    if isinstance(contents, dict) and contents.get("version") == 1:
        return contents | {"version": 2, "network": {}, "hosts": []}
    return contents
