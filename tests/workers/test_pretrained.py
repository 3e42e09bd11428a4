"""`weights=` reads what `from_pretrained` would, and `from_pretrained` reads what `export` writes."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from piper import recipe
from piper.errors import CheckpointError, LaunchError
from piper.frontends.pytorch.state.pretrained.layout import TorchFileLayout
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata
from piper.runtime.checkpoint import hub, matching, weight_files
from piper.runtime.checkpoint.file_tensors import FileTensors
from support.plain import assert_equal
from support.pretrained import (
    BATCH,
    EXPERTS,
    SIZES,
    any_plan,
    first_weights,
    logits,
    loss,
    on_meta,
    plan_of,
    tiny,
)

slow = pytest.mark.slow
GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=31)
    return transformers.LlavaForConditionalGeneration(config)


ARCHITECTURES = {
    "tied": lambda: tiny(tie_word_embeddings=True),
    "experts": lambda: tiny("Qwen3MoeForCausalLM", **EXPERTS),
    "renamed experts": lambda: tiny("MixtralForCausalLM", num_local_experts=3),
    "tied bias": lambda: tiny("BertForMaskedLM"),
    "fused attention": lambda: tiny("NomicBertForMaskedLM"),
    "old layout": llava,
}


def test_a_shard_of_stacked_experts_opens_only_its_own_experts(tmp_path):
    model = ARCHITECTURES["experts"]()
    model.save_pretrained(tmp_path)
    layout, wanted = TorchFileLayout(on_meta(tmp_path)), model.get_parameter(GATE_UP).detach()
    stored, opened = matching.find(FileTensors(tmp_path), layout).weights[GATE_UP], set()

    def spy(name):
        return lambda: opened.add(int(name.split(".")[5])) or stored.inputs[name]()

    spied = replace(stored, inputs={name: spy(name) for name in stored.inputs})
    shape, size = tuple(wanted.shape), wanted[0].numel()
    for piece, experts in [
        (FlatShard(0, range(size + 5, 3 * size - 7)), {1, 2}),
        (FlatShard(0, range(size, 3 * size), (shape, 0, (3, 10, 11))), {10, 11}),
        (FlatShard(0, range(3, 100), (shape, 1, (0, 1, 8, 9))), {0, 1}),
    ]:
        opened.clear()
        shard = ShardMetadata(GATE_UP, layout.arrays[GATE_UP], None, piece)
        assert torch.equal(spied.read(shard), piece.of(wanted))
        assert opened == experts


@slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_files_go_in_and_come_out_as_transformers_has_them(pool, tmp_path, monkeypatch, name):
    model = ARCHITECTURES[name]()
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size=4000)
    with torch.device("meta"):
        empty = type(model)(model.config)
    run = pool.launch(any_plan(empty), tmp_path / "sharded")
    assert_equal(run.parameters(), dict(model.named_parameters()), 0, "weights")
    run.export(out := tmp_path / "out")
    wanted = load_file(tmp_path / "whole" / "model.safetensors")
    assert_equal(load_file(out / "model.safetensors"), wanted, 0, "the file")
    monkeypatch.setattr(weight_files, "file_bytes", lambda total: 1000)
    run.export(out)
    assert torch.equal(logits(type(model).from_pretrained(out)), logits(model))


@slow
@pytest.mark.parametrize("strategy", [recipe(dp=4, ep=2, zero=3), recipe(dp=2, tp=2, zero=1)])
def test_workers_read_their_shards_of_experts(pool, tmp_path, strategy):
    model = tiny("Qwen3MoeForCausalLM", **EXPERTS | {"num_experts": 4}, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    run = pool.launch(plan_of(on_meta(tmp_path), strategy), tmp_path)
    assert_equal(run.parameters(), dict(model.named_parameters()), 0, "weights")
    assert run.step(BATCH).loss == pytest.approx(loss(model, BATCH).item(), rel=1e-5)


@slow
@pytest.mark.parametrize("zipped", [True, False])
def test_old_pickles_with_old_names_are_read(pool, tmp_path, zipped):
    model = tiny("BertForMaskedLM")
    state = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in model.state_dict().items()
    }
    for tensor in state.values():
        tensor.normal_()
    model.config.save_pretrained(tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    run = pool.launch(any_plan(on_meta(tmp_path, "AutoModelForMaskedLM")), tmp_path)
    assert_equal(run.parameters(), dict(model.named_parameters()), 0, "weights")


class Holder(nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


@slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["model", "policy"])
def test_a_pretrained_submodule_is_found_and_a_new_head_is_initialised(pool, tmp_path, name):
    model = ARCHITECTURES["experts"]()
    model.save_pretrained(tmp_path)
    teacher = ARCHITECTURES["experts"]()
    modules = {
        name: on_meta(tmp_path),
        "teacher": teacher,
        "value": nn.Linear(16, 1, device="meta"),
    }
    with pytest.warns(UserWarning) as caught:
        run = pool.launch(any_plan(holder := Holder(**modules)), tmp_path)
    assert "value.weight, value.bias, so they are newly initialised" in str(caught[0].message)
    weights = run.parameters()
    wanted = dict(Holder(**{name: model, "teacher": teacher}).named_parameters())
    assert_equal({key: weights[key] for key in wanted}, wanted, 0, "weights")
    run.export(tmp_path)  # in the place of a model that it is not
    assert not (tmp_path / "config.json").exists()
    assert_equal(first_weights(holder, tmp_path), weights, 0, "the export")


@slow
def test_a_dict_gives_each_submodule_its_files_and_no_backbone_starts_at_random(tmp_path):
    towers = {"text": tiny(), "encoder": tiny("BertModel")}
    for name, tower in towers.items():
        tower.save_pretrained(tmp_path / name)
    empty = Holder(
        text=on_meta(tmp_path / "text"), encoder=on_meta(tmp_path / "encoder", "AutoModel")
    )
    weights = first_weights(empty, {name: tmp_path / name for name in towers})
    assert_equal(weights, dict(Holder(**towers).named_parameters()), 0, "weights")
    with pytest.raises(LaunchError, match=r"lacks encoder\.embeddings"):
        first_weights(empty, tmp_path / "text")
    with pytest.warns(UserWarning, match=r"names no files for encoder\.embeddings"):
        first_weights(empty, {"text": tmp_path / "text"})
    with pytest.raises(LaunchError, match="no part or module 'txt'"):
        first_weights(empty, {"txt": tmp_path / "text"})
    with pytest.raises(LaunchError, match=r"lacks model\.layers\.2\."):
        first_weights(on_meta(tmp_path / "text", num_hidden_layers=3), tmp_path / "text")
    classifier = on_meta(tmp_path / "text", "AutoModelForSequenceClassification")
    with pytest.warns(UserWarning) as caught:
        score = first_weights(classifier, tmp_path / "text")["score.weight"]
    assert "lacks score.weight, so they are newly" in str(caught[0].message)
    assert score.std() == pytest.approx(0.02, rel=0.5)


@slow
def test_a_head_that_only_the_files_untie_is_read_once_the_error_is_followed(pool, tmp_path):
    """T5 ties its head whatever its configuration says, and the files of Flan-T5 have one of their own."""
    config = transformers.T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(torch.randn(32, 8))
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = type(model)(config)
    with pytest.raises(CheckpointError, match=r"copy\.deepcopy\(model\.lm_head\.weight\)"):
        pool.launch(any_plan(empty), tmp_path)
    empty.lm_head.weight = copy.deepcopy(empty.lm_head.weight)
    run, wanted = pool.launch(any_plan(empty), tmp_path), dict(model.named_parameters())
    assert_equal(run.parameters(), wanted, 0, "weights")
    run.export(out := tmp_path / "out")
    assert_equal(dict(type(model).from_pretrained(out).named_parameters()), wanted, 0, "exported")


@slow
def test_converted_weights_keep_their_meaning(tmp_path):
    ARCHITECTURES["experts"]().save_pretrained(tmp_path)
    path, expert = tmp_path / "model.safetensors", "model.layers.0.mlp.experts.3.up_proj.weight"
    state = load_file(path)
    state = {name: tensor.clone() for name, tensor in state.items()}
    save_file(state | {f"{expert}_scale_inv": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match="weight_scale_inv, which the model lacks"):
        first_weights(on_meta(tmp_path), tmp_path)
    del state[expert]
    save_file(state, path)
    with pytest.raises(CheckpointError, match=f"cannot make {GATE_UP}"):
        first_weights(on_meta(tmp_path), tmp_path)


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    def unreachable(name, download):
        raise ConnectionError("no route\nand much more")

    monkeypatch.setattr(hub, "_snapshot", unreachable)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for path in ("runs/frist", "./first", "a/b/c", "a/model.safetensors", tmp_path / "first"):
        with pytest.raises(CheckpointError, match="does not exist") as caught:
            hub.locate(path, bare_names=True)
        assert "no route" not in str(caught.value)
    with pytest.raises(CheckpointError, match=r"rnus/first does not exist in (.|\n)*no route$"):
        hub.locate("rnus/first", bare_names=True)


@slow
def test_a_name_on_the_hub_is_read_as_from_pretrained_reads_it():
    name = "distilbert/distilgpt2"
    wanted = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_equal(first_weights(on_meta(name), name), dict(wanted.named_parameters()), 0, "weights")


def parametrised(model):
    nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    model.model.layers[0].mlp.up_proj.parametrizations.weight.original0.data.mul_(3)
    return model


def wrapped_layers(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    return model


def tied_by_hand(model):
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def untied_by_hand(model):
    model.config.tie_word_embeddings = True
    return model


@slow
@pytest.mark.parametrize(
    "change",
    [parametrised, wrapped_layers, tied_by_hand, untied_by_hand, torch.compile, nn.Module.bfloat16],
)
def test_a_changed_model_loads_back_to_its_logits(pool, tmp_path, change):
    model = change(tiny())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "."}))
    pool.launch(any_plan(model)).export(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        wanted = logits(model)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), wanted)


@slow
def test_a_backbone_without_its_pooler_is_exported(pool, tmp_path):
    model = transformers.BertModel(tiny("BertModel").config, add_pooling_layer=False)
    pool.launch(any_plan(model)).export(tmp_path)
    loaded = transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert_equal(loaded.state_dict(), model.state_dict(), 0, "weights")


@slow
def test_a_model_that_its_config_does_not_describe_is_not_exported(pool, tmp_path):
    pruned, biased = tiny(), tiny()
    del pruned.model.layers[1]
    biased.lm_head = nn.Linear(16, 32)
    for model, message in [
        (pruned, r"lacks model\.layers\.1"),
        (biased, r"also has lm_head\.bias"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            pool.launch(any_plan(model)).export(tmp_path)
    assert not list(tmp_path.iterdir())
