"""Makes the two pictures of charts.md, beside this file."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import piper

HERE = Path(__file__).parent
LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def simulated(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B))
        stored = Path(folder, "step.json")
        command = [sys.executable, "-m", "piper", "simulate", folder, "--out", stored]
        subprocess.run([*command, "--sequence", "8192", *flags.split()], check=True)
        return piper.Timeline.load(stored)


pipeline = simulated("--rows 32 --pp 4 --tp 2 --dp 4 --microbatches 8 --zero 1")
piper.viz.chart({"Llama-3-8B": pipeline}, width=480).save(HERE / "chart_llama.png")

zero_3 = simulated("--rows 64 --dp 64 --microbatches 1 --zero 3")
piper.viz.chart(
    {"Llama-3-8B under ZeRO-3": zero_3},
    window=(0.25, 0.55),
    label="LAYER",
    summary=False,
    width=240,
    font="STIXGeneral",
    font_size=8,
    colors={"F": "#cfe3f5", "B": "#2b5d8a"},
    legend={
        "F": "forward",
        "B": "backward",
        "all-gather": "",
        "reduce-scatter": "",
        "activations": "",
        "capacity": "",
    },
).save(HERE / "chart_column.svg")
