"""`piper plan`, `simulate` and `search` on a Hugging Face configuration, and on a cluster's flags."""

import functools
import json
import re
import resource
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest

import piper
from piper.cli.hugging_face import capture_config, summary
from piper.graph import ir_of

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 64,
    "torch_dtype": "bfloat16",
}
PARAMETERS = 2 * 256 * 64 + 4 * 64 * 64 + 3 * 64 * 128 + 3 * 64


def write(folder="model", encoding="utf-8", **changes):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(LLAMA | changes), encoding)


def test_a_folder_is_planned_as_it_is_simulated(piper_):
    write()
    simulated = piper_("simulate model --dp 2 --microbatches 3 --json")
    assert simulated["model"] == (
        "73.9K parameters in 1 layer; bfloat16 with float32 weights, fused attention; "
        "6 sequences of 64 tokens"
    )
    assert simulated["tokens_per_second"] == pytest.approx(6 * 64 / simulated["step_time"])
    assert simulated["memory_left"] == 80 * 2**30 - simulated["peak_memory"]["0"]
    planned = piper_("plan model --dp 2 --microbatches 3 --json")
    names = ("step_time", "tokens_per_second", "mfu", "memory_left", "fits")
    assert simulated["fits"] and all(planned[name] == simulated[name] for name in names)


@pytest.mark.slow
def test_dtype_and_kernel_show_in_the_memory(piper_):
    write(max_position_embeddings=2048)

    def at_peak(flags):
        piper_(f"simulate model --sequence 1024 {flags} --out a.json")
        categories = piper.Timeline.load("a.json").memory[0].categories
        return {name: int(sizes.max()) for name, sizes in categories.items()}

    mixed, narrow, wide = (at_peak(f"--dtype {each}") for each in ("mixed", "bfloat16", "float32"))
    assert mixed["optimizer"] == wide["optimizer"] == pytest.approx(8 * PARAMETERS, rel=0.01)
    assert narrow["optimizer"] == pytest.approx(4 * PARAMETERS, rel=0.01)
    assert narrow["activations"] < mixed["activations"] < wide["activations"]
    scores = 4 * 1024 * 1024 * 2
    assert at_peak("--attention-kernel eager")["activations"] > mixed["activations"] + scores


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_built_in_model_takes_a_sequence_and_a_dtype(piper_, framework):
    line = f"simulate tiny --layers 1 --framework {framework} --rows 4 --sequence 48 --json"
    wide, mixed, narrow = (piper_(f"{line} --dtype {d}") for d in ("float32", "mixed", "bfloat16"))
    assert wide["tokens_per_second"] == pytest.approx(4 * 48 / wide["step_time"])
    assert narrow["peak_memory"]["0"] < mixed["peak_memory"]["0"] < wide["peak_memory"]["0"]


def test_neither_weights_nor_batch_take_memory(tmp_path):
    write(tmp_path, hidden_size=2**16, vocab_size=2**20, max_position_embeddings=2**20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    graph = capture_config(str(tmp_path), rows=2**13, sequence=2**14)
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert kibibytes < 2**20  # which one array of the batch would take
    model = ir_of(graph).model
    assert all(array.is_meta for array in (*model.arrays().values(), *model.example.tree.leaves))
    assert model.tokens(1) == 2**27 and summary(graph).startswith("155B parameters")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "with_experts"),
    [
        ({"model_type": "gpt2", "n_positions": 64}, 0),
        ({"model_type": "opt", "ffn_dim": 32, "word_embed_proj_dim": 64}, 0),
        ({"model_type": "gemma3_text", "num_key_value_heads": 2, "sliding_window": 8}, 0),
        ({"model_type": "mixtral", "num_key_value_heads": 2}, 3),
        ({"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 16}, 3),
        (
            {
                "model_type": "deepseek_v3",
                "auto_map": {
                    "AutoConfig": "its_own.Config",
                    "AutoModelForCausalLM": "its_own.Model",
                },
                "quantization_config": {"quant_method": "fp8"},
                "first_k_dense_replace": 1,
                "num_key_value_heads": 4,
                "n_routed_experts": 16,
                "moe_intermediate_size": 16,
            },
            2,
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_layers_and_experts_are_tagged(tmp_path, changes, with_experts):
    write(tmp_path, architectures=None, **changes)
    (tmp_path / "its_own.py").write_text("raise SystemExit('A model ran its own code.')")
    graph = capture_config(str(tmp_path), rows=2, sequence=16, layers=3)
    assert (len(graph.values("LAYER")), len(graph.values("EP"))) == (3, with_experts)
    assert ir_of(graph).model.tokens(1) == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_itself_as_windows_saves_it(tmp_path, encoding):
    write(tmp_path, encoding)
    weights = ir_of(capture_config(str(tmp_path / "config.json"), 2)).model.weights.values()
    assert sum(weight.array.size for weight in weights if weight.trainable) == PARAMETERS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "runs no code"),
        ({"num_attention_heads": 5}, "transformers refuses model/config.json"),
        ({"num_hidden_layers": 0}, "has no layers"),
        ({"hidden_act": "mine"}, "cannot build"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no causal language model"),
        ({"model_type": "bert", "architectures": None}, "no causal language model"),
        ({"model_type": "bart", "architectures": None}, "no causal language model"),
        ({"model_type": "llava"}, "multimodal"),
    ],
)
def test_a_configuration_that_cannot_be_planned(piper_, changes, message):
    write(**changes)
    assert message in piper_("plan model", code=1)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("plan .", 1, "has no config.json"),
        ("plan ./absent", 1, "no file or folder"),
        ("plan model --sequence 65", 1, "up to 64 tokens"),
        ("plan model --rows 3 --dp 2 --microbatches 2", 2, "at least 4"),
        ("plan model --framework jax", 2, "built-in"),
        ("plan model --attention eager", 2, "--attention-kernel"),
        ("run model", 2, "takes weights and data"),
        ("profile owner/name", 2, "takes weights and data"),
        ("plan tiny --attention-kernel eager", 2, "Hugging Face"),
        ("plan train.py:graph --dtype float32", 2, "makes its own"),
        ("plan synthetic --balance", 1, "no effect with one stage"),
        ("plan synthetic --strategy a.json --offload weights", 2, "takes the place"),
        ("plan synthetic --sequence 8", 2, "no batch"),
        ("plan synthetic --costs 1,1,1 --device-memory 40", 2, "changes a preset"),
        ("plan synthetic --bandwidth-between 0", 2, "above 0"),
        ("plan synthetic --bandwidth-within nan", 2, "above 0"),
        ("plan synthetic --devices-per-link 3", 1, "does not divide"),
    ],
)
def test_refusals(piper_, line, code, message):
    write()
    assert message in piper_(line, code)


def test_without_transformers(piper_, monkeypatch):
    write()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "extra 'transformers'" in piper_("plan model", code=1)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The paths that the real client has asked of a stand-in for the Hub."""
    asked, body = [], json.dumps(LLAMA).encode()
    refusals = {"GatedRepo": 401, "RepoNotFound": 401, "EntryNotFound": 404}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            name = self.path.split("/")[2]
            self.send_response(refusals.get(name, 200))
            headers = {"X-Error-Code": name} if name in refusals else {"ETag": '"1"'}
            for header in (
                headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}
            ).items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


@pytest.mark.slow
def test_only_the_configuration_is_downloaded(piper_, hub, monkeypatch):
    assert "73.9K parameters" in piper_("plan https://huggingface.co/owner/llama")
    assert {path.rpartition("/")[2] for path in hub} == {"config.json"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "73.9K parameters" in piper_("plan owner/llama")
    assert "offline mode" in piper_("plan owner/other", code=1)


def test_what_the_hub_refuses(piper_, hub):
    assert "is a gated model" in piper_("plan owner/GatedRepo", code=1)
    assert "no such model" in piper_("plan owner/RepoNotFound", code=1)
    assert "has no config.json" in piper_("plan owner/EntryNotFound", code=1)


def test_the_flags_make_the_cluster_that_python_would(piper_):
    preset = piper.costs.Cluster.b200()
    cluster = piper.costs.Cluster.b200(
        devices_per_node=4,
        devices_per_link=2,
        within=replace(preset.within, bandwidth=1e9),
        between=replace(preset.between, bandwidth=0.5e9),
        device=replace(preset.device, memory=2**30),
    )
    costs, graph = (
        piper.costs.Roofline(cluster),
        piper.synthetic(2, 2**20, 2**19, 2**16, weight_bytes=2**20),
    )
    expected = piper.simulate(piper.compile(graph, piper.recipe(dp=8, over="LAYER"), costs), costs)
    report = piper_(
        "simulate synthetic --layers 2 --dp 8 --costs B200 --devices-per-node 4 --devices-per-link 2 "
        "--bandwidth-within 1 --bandwidth-between 0.5 --device-memory 1 --json"
    )
    assert (report["step_time"], report["memory_left"]) == (
        expected.step_time,
        expected.memory_left,
    )
    assert report["cluster"] == (
        "B200 with 1 GiB, 4 to a node; 1 GB/s within a node, 0.5 GB/s out of it for every 2 devices"
    )


@pytest.mark.parametrize(
    "line",
    [
        "plan synthetic",
        "simulate synthetic",
        pytest.param("search model --devices 1 --memory-limit 1", marks=pytest.mark.slow),
    ],
)
def test_every_command_says_that_a_plan_does_not_fit(piper_, line):
    write()
    line += " --device-memory 0.0009765625"
    assert "does not fit in 1 MiB" in piper_(line)
    report = piper_(f"{line} --json")
    figures = report["candidates"][0] if "candidates" in report else report
    assert figures["fits"] is False and figures["memory_left"] < 0


@pytest.mark.slow
def test_balance_takes_layers_from_the_stage_with_the_head(piper_):
    write(hidden_size=2048, vocab_size=2**16, num_hidden_layers=6, max_position_embeddings=4096)
    line = "simulate model --pp 2 --microbatches 8 --json"
    assert piper_(f"{line} --balance")["step_time"] < 0.9 * piper_(line)["step_time"]


def test_offload_frees_the_device_and_tells_what_the_host_holds(piper_):
    line = "simulate synthetic --costs h100"
    assert " MiB on the host" in piper_(f"{line} --offload activations")
    assert "on the host" not in piper_(line)
    flags = "--offload activations --offload weights --offload weights"
    assert piper_(f"plan synthetic {flags} --json")["strategy"].count("offload(") == 2


@pytest.mark.slow
def test_the_walk_through_runs_with_two_layers(piper_, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    [config], [program] = (
        re.findall(f"```{k}\n(.*?)```", page, re.DOTALL) for k in ("json", "python")
    )
    Path("llama-3-8b").mkdir()
    Path("llama-3-8b/config.json").write_text(
        json.dumps(json.loads(config) | {"num_hidden_layers": 2})
    )
    lines = re.findall(r"^\$ piper (.*)", page, re.MULTILINE)
    assert len(lines) == 3
    for line in lines:
        assert "tokens/s" in piper_(f"{line} --seconds 1" if line.startswith("search") else line)
    monkeypatch.syspath_prepend(Path.cwd())
    exec(program, names := {})
    assert len(sys.modules.pop("best").strategy(names["graph"]).devices()) == 64
    assert piper.simulate(names["plan"], names["costs"]).memory_left > 0


def test_a_plan_stands_without_its_prediction(piper_, monkeypatch):
    def refuse(plan, costs):
        raise piper.PiperError("H100 has no rate for int8.")

    monkeypatch.setattr(piper, "simulate", refuse, raising=False)
    printed = piper_("plan synthetic")
    assert "verified" in printed and "no prediction for 1,1,1: H100 has no rate" in printed
