"""Nothing that changes a weight's meaning is dropped, whether it comes from files or is initialised."""

import json
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import piper
from piper.errors import CheckpointError
from piper.frontends.pytorch.state.initialising import Initialiser
from piper.graph import ir_of
from piper.runtime.driver.initial_weights import InitialWeights
from support import models
from support.plain import assert_equal, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLOAT8 = torch.float8_e4m3fn


def two_layers(tied=False):
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def plan_of(model):
    ids = torch.arange(4)
    return piper.compile(piper.capture(lambda m, i: m(i).mean(), model, ids, optimizer=sgd(model)))


@pytest.fixture(scope="module", params=["torch", "jax"])
def plan(request):
    if request.param == "torch":
        return plan_of(two_layers().to("meta"))

    def loss(model, ids):
        return jnp.mean(model["0"]["weight"][ids] @ model["1"]["weight"])

    model = {name: {"weight": jax.ShapeDtypeStruct((64, 64), "float32")} for name in "01"}
    return piper.compile(piper.capture(loss, model, jnp.arange(4), optimizer=optax.sgd(0.1)))


def find(plan, folder, changes=(), **files):
    """Does all that `launch` does before it needs workers."""
    weights = {f"{layer}.weight": torch.ones(64, 64) for layer in range(2)}
    save_file(weights | dict(changes), folder / "model.safetensors")
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    InitialWeights(ir_of(plan.graph).model, folder)


@pytest.mark.parametrize(
    "name",
    [
        "weight_scale_inv",
        "weight.absmax",
        "qzeros",
        "SCB",
        "bias",
        "lora_A.default.weight",
        "parametrizations.weight.original0",
        "a_name_that_nobody_has_used",
    ],
)
def test_what_belongs_to_a_layer_that_is_read_is_refused(plan, tmp_path, name):
    with pytest.raises(CheckpointError, match=rf"has 1\.{name}, which the model lacks"):
        find(plan, tmp_path, {f"1.{name}": torch.ones(1)})


def test_a_scale_is_told_from_another_weight_in_a_flat_model(twin, tmp_path):
    captured, weights = twin.plan(None).graph._ir.model, twin.named(twin.model())
    weights = {name: torch.as_tensor(each) for name, each in weights.items()}
    save_file(weights | {"head_scale": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="has head_scale"):
        InitialWeights(captured, tmp_path)
    save_file(weights | {"head_2": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="also has head_2, which the model lacks"):
        InitialWeights(captured, tmp_path)


def test_float8_is_never_widened_without_a_word(plan, tmp_path):
    codes = {"1.weight": torch.ones(64, 64).to(FLOAT8)}
    with pytest.raises(CheckpointError, match=r"1\.weight in 8 bits.* also factors\.1"):
        find(plan, tmp_path, codes | {"factors.1": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"1\.weight in 8 bits or fewer, and no scales"):
        find(plan, tmp_path, codes)


def test_a_folder_that_says_it_is_quantised_or_adapted_is_refused(plan, tmp_path):
    quantised = {"quantization_config": {"quant_method": "fp8"}}
    for config in (quantised, {"text_config": quantised}):
        with pytest.raises(CheckpointError, match=r"config\.json has quantization_config"):
            find(plan, tmp_path, config=config)
    find(plan, tmp_path, config={"quantization_config": None})
    save_file({"lora_A": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"the adapter adapter_model\.safetensors"):
        find(plan, tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has hf_quant_config\.json"):
        find(plan, tmp_path, hf_quant_config={})


def test_a_model_that_holds_the_codes_and_scales_itself_reads_them(tmp_path):
    model = two_layers()
    own = {"codes": torch.ones(2, 2, dtype=torch.int8), "scale": torch.ones(1)}
    for name, tensor in own.items():
        model[1].register_buffer(name, tensor)
    changes = {f"1.{name}": tensor for name, tensor in own.items()}
    find(plan_of(model), tmp_path, changes, config={"quantization_config": {"bits": 8}})


def test_a_tied_weight_is_read_only_if_its_names_agree(pool, tmp_path):
    tied = plan_of(two_layers(tied=True))
    find(tied, tmp_path)
    message = r"0\.weight and 1\.weight are one weight in the model, but differ"
    with pytest.raises(CheckpointError, match=message):
        find(tied, tmp_path, {"1.weight": torch.zeros(64, 64)})
    pool.launch(plan_of(two_layers())).save(tmp_path / "checkpoint")
    with pytest.raises(CheckpointError, match=message):
        InitialWeights(ir_of(tied.graph).model, tmp_path / "checkpoint")


def test_an_old_folder_from_the_hub_is_read_without_a_word(pool, tmp_path):
    loss, model, make_batch, _ = models.gpt2()
    model.transformer.save_pretrained(tmp_path)
    old = ["h.0.attn.bias", "h.0.attn.masked_bias", "h.0.attn.rotary_emb.inv_freq", "position_ids"]
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(1) for name in old}, path)
    with torch.device("meta"):
        empty = type(model)(model.config)
    with warnings.catch_warnings(action="ignore"):
        plan = piper.compile(piper.capture(loss, empty, make_batch(), optimizer=sgd(empty)))
    assert_equal(pool.launch(plan, tmp_path).parameters(), dict(model.named_parameters()), 0, "all")


@pytest.mark.parametrize(("maker", "borrower"), [(0, 1), (1, 0)])
def test_a_tie_whose_direction_matters_is_warned_of_until_the_user_chooses(maker, borrower):
    with torch.device("meta"):
        model = two_layers()
    model[borrower].weight = model[maker].weight
    with pytest.warns(UserWarning, match=r"0\.weight and 1\.weight are one .* starts as 1\.weight"):
        value = Initialiser(model, None, 0)("0.weight")
    assert value.std() == pytest.approx(two_layers()[1].weight.std().item(), rel=0.1)
    chosen = Initialiser(model, lambda model: model[maker].reset_parameters(), 0)("0.weight")
    assert chosen.std() == pytest.approx(two_layers()[maker].weight.std().item(), rel=0.1)


def test_a_tied_weight_starts_in_the_only_module_that_initialises_it():
    with torch.device("meta"):
        model = nn.Sequential(nn.Module(), nn.Embedding(64, 64))
    model[0].weight = model[1].weight
    assert Initialiser(model, None, 0)("0.weight").std() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("name", ["RobertaForCausalLM", "BertForMaskedLM", "GPT2LMHeadModel"])
def test_a_tied_model_of_transformers_starts_as_it_would_plainly(name):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = kind.config_class(**sizes, vocab_size=64, pad_token_id=1)
    plain = kind(config)
    with torch.device("meta"):
        initialiser = Initialiser(kind(config), None, 0)
    table = plain.get_input_embeddings().weight
    [first] = (name for name, each in plain.named_parameters() if each is table)
    value = initialiser(first)
    assert value.std() == pytest.approx(table.std().item(), rel=0.1)
    assert torch.equal(value.any(1), table.any(1))
