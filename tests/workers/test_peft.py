"""Adapters on a base that is read from its files start as PEFT's would, and go back to PEFT."""

import copy
import re
import subprocess
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file

from piper import recipe
from piper.errors import CheckpointError, LaunchError
from support.plain import assert_equal, piper_outcome, plain_outcome, sgd
from support.pretrained import (
    BATCH,
    EXPERTS,
    any_plan,
    first_weights,
    logits,
    loss,
    on_meta,
    plan_of,
    tiny,
)

pytestmark = pytest.mark.slow

CONFIGS = {
    "lora": lambda: LoraConfig(r=2, task_type="CAUSAL_LM"),
    "embeddings": lambda: LoraConfig(r=2, target_modules=["embed_tokens", "lm_head", "up_proj"]),
    "copies": lambda: LoraConfig(
        r=2, modules_to_save=["lm_head", "norm"], rank_pattern={"q_proj": 3}
    ),
    "dora": lambda: LoraConfig(r=2, use_dora=True, target_modules="all-linear"),
    "pissa": lambda: LoraConfig(r=2, init_lora_weights="pissa"),
    "olora": lambda: LoraConfig(r=2, init_lora_weights="olora"),
    "tokens": lambda: LoraConfig(r=2, trainable_token_indices=[3, 7, 12]),
    "ia3": lambda: peft.IA3Config(),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    "norms": lambda: peft.LNTuningConfig(),
}
RANDOM = ("lora_A", "lora_embedding_B", "hada_w1", "hada_w2_a")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)  # a module's fixtures are made before a test's seed is set
    folder, model = tmp_path_factory.mktemp("base"), tiny()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapted(model, config):
    return peft.get_peft_model(model, copy.deepcopy(config))


def with_weights(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].clone()
    return model


def shaken(run, model):
    """Changes all that trains, and returns the run's weights."""
    weights = run.parameters()
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    run.set_parameters(
        {name: weights[name] + torch.rand_like(weights[name]) / 5 for name in trained}
    )
    return run.parameters()


@pytest.mark.parametrize("name", CONFIGS)
def test_an_adapter_starts_as_pefts_would_is_loaded_by_it_and_goes_on(pool, base, tmp_path, name):
    config = CONFIGS[name]()
    with torch.device("meta"):
        empty = adapted(on_meta(base), config)
    plain = adapted(loaded(base), config)
    plan = any_plan(empty)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = pool.launch(plan, base)
    first = run.parameters()
    for key, wanted in plain.named_parameters():
        if any(part in key for part in RANDOM) and name not in ("pissa", "olora"):
            assert first[key].std() == pytest.approx(wanted.std().item(), rel=0.7), key
        else:
            torch.testing.assert_close(first[key], wanted.detach(), msg=key)

    weights = shaken(run, empty)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run.export(tmp_path)
    wanted = logits(with_weights(plain, weights))
    auto = peft.AutoPeftModelForCausalLM if config.task_type else peft.AutoPeftModel
    for model in (
        peft.PeftModel.from_pretrained(loaded(base), tmp_path),
        auto.from_pretrained(tmp_path),
    ):
        assert torch.equal(logits(model), wanted)
    plain.save_pretrained(own := tmp_path / "own")
    if torch.equal(logits(loaded(own)), wanted):  # transformers does not load every kind
        assert torch.equal(logits(loaded(tmp_path)), wanted)
    else:
        assert name not in ("lora", "copies")
    if name not in ("pissa", "olora", "embeddings"):
        file = "adapter_model.safetensors"
        assert_equal(load_file(tmp_path / file), load_file(own / file), 0, "the file")
    for folder in (tmp_path, own):
        assert_equal(first_weights(empty, folder), weights, 0, "the saved adapter")


def test_lora_trains_on_a_pipeline_like_the_plain_model(pool, base):
    empty = adapted(on_meta(base), CONFIGS["copies"]())
    strategy = recipe(pp=2, dp=2, zero=3, microbatches=2, over="LAYER")
    run = pool.launch(plan_of(empty, strategy, tags={"LAYER": "**.layers.*"}), base)
    plain = with_weights(adapted(loaded(base), CONFIGS["copies"]()), run.parameters())
    assert torch.equal(logits(plain), logits(loaded(base)))
    batches = [BATCH, BATCH]
    piper_outcome(run, batches).assert_equals(plain_outcome(loss, plain, batches, sgd), 1e-5)


PROMPT = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
PROMPTS = {
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "p-tuning": lambda: peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
}


@pytest.mark.parametrize("name", CONFIGS | PROMPTS)
def test_every_adapter_trains_from_meta_like_the_plain_model(pool, base, tmp_path, name):
    config = (CONFIGS | PROMPTS)[name]()
    with torch.device("meta"):
        empty = adapted(on_meta(base), config).eval()
    strategy = recipe(pp=2, microbatches=2, over="LAYER")
    across_rows = {"across_rows": "microbatch"} if name in ("prompt", "p-tuning") else {}
    run = pool.launch(plan_of(empty, strategy, tags={"LAYER": "**.layers.*"}, **across_rows), base)
    plain = with_weights(adapted(loaded(base), config).eval(), shaken(run, empty))
    batches = [
        BATCH,
        BATCH | {"labels": BATCH["labels"].masked_fill(torch.ones(4, 6).tril() > 0, -100)},
    ]
    piper_outcome(run, batches).assert_equals(plain_outcome(loss, plain, batches, sgd), 1e-5)
    run.export(tmp_path)
    exported = peft.PeftModel.from_pretrained(loaded(base), tmp_path)
    torch.testing.assert_close(logits(exported), logits(run.write_back()))


def test_what_the_bases_files_do_not_hold_goes_with_the_adapter(pool, base, tmp_path):
    model = adapted(loaded(base), CONFIGS["lora"]())
    model.base_model.model.model.norm.weight.requires_grad_()
    model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.requires_grad_()
    pool.launch(any_plan(tiny())).export(tmp_path / "other")
    run = pool.launch(any_plan(model))
    run.set_parameters({"base_model.model.lm_head.weight": torch.randn(32, 16)})
    shaken(run, model)
    with pytest.warns(UserWarning, match=r"does not hold the run's base_model\.model\.lm_head"):
        run.export(out := tmp_path / "other")
    assert {file.name for file in out.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    wanted = logits(run.write_back())
    assert torch.equal(logits(peft.PeftModel.from_pretrained(loaded(base), out)), wanted)
    assert torch.equal(logits(loaded(out)), wanted)


@pytest.mark.parametrize(
    "wrap", [adapted, lambda model, config: model.add_adapter(config) or model]
)
def test_a_base_that_is_in_no_files_is_exported_too(pool, tmp_path, wrap):
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = wrap(tiny("Qwen3MoeForCausalLM", **EXPERTS), config)
    run = pool.launch(any_plan(model))
    weights = shaken(run, model)
    with pytest.warns(UserWarning, match="so it is in .*base_model"):
        run.export(tmp_path)
    wanted = logits(run.write_back())
    assert torch.equal(logits(peft.AutoPeftModel.from_pretrained(tmp_path)), wanted)
    empty = wrap(on_meta(tmp_path / "base_model"), copy.deepcopy(config))
    assert_equal(first_weights(empty, tmp_path), weights, 0, "the saved adapter")
    assert not first_weights(empty, tmp_path / "base_model")[
        next(k for k in weights if "_B" in k)
    ].any()


def test_an_export_into_the_bases_folder_keeps_the_base(pool, tmp_path):
    tiny().save_pretrained(tmp_path)
    plain, empty = (adapted(make(tmp_path), CONFIGS["lora"]()) for make in (loaded, on_meta))
    run = pool.launch(any_plan(empty), tmp_path)
    weights = shaken(run, empty)
    run.export(tmp_path)
    assert torch.equal(logits(loaded(tmp_path)), logits(with_weights(plain, weights)))
    assert_equal(first_weights(empty, tmp_path), weights, 0, "both")


def test_a_new_head_and_a_prompt_are_trained_and_exported(pool, base, tmp_path):
    kind = "AutoModelForSequenceClassification"
    for config in (
        LoraConfig(r=2, task_type="SEQ_CLS"),
        peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=8, task_type="SEQ_CLS"),
    ):
        empty = adapted(on_meta(base, kind), config)
        with pytest.warns(UserWarning):
            run = pool.launch(any_plan(empty), base)
        weights = shaken(run, empty)
        run.export(tmp_path)
        plain = adapted(getattr(transformers, kind).from_pretrained(base), config)
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path)
        assert torch.equal(logits(model), logits(with_weights(plain, weights)))


def test_adapters_on_a_random_base_start_at_zero_unless_a_function_says_otherwise(base):
    empty = adapted(on_meta(base), CONFIGS["copies"]())
    weights, head = first_weights(empty, None), "base_model.model.lm_head.{}.weight".format
    assert torch.equal(weights[head("original_module")], weights[head("modules_to_save.default")])
    first, *others = (key for key in weights if "lora_B" in key)
    weights = first_weights(empty, lambda model: model.get_parameter(first).add_(2))
    assert (weights[first] == 2).all() and not any(weights[key].any() for key in others)


def test_a_compiled_model_exports_its_active_adapter_and_the_others_by_name(pool, base, tmp_path):
    def build(model):
        model = adapted(model, CONFIGS["lora"]())
        model.add_adapter("second", LoraConfig(r=3, target_modules=["q_proj", "up_proj"]))
        model.set_adapter("second")
        return model

    compiled = torch.compile(build(on_meta(base)))
    run = pool.launch(any_plan(compiled), base)
    weights = {key.removeprefix("_orig_mod."): x for key, x in shaken(run, compiled).items()}
    run.export(tmp_path)
    wanted = logits(with_weights(build(loaded(base)), weights))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(loaded(base), tmp_path)), wanted)
    other = peft.PeftModel.from_pretrained(loaded(base), tmp_path / "default")
    assert torch.equal(logits(other), logits(loaded(base)))


def test_adapters_on_a_module_of_the_users_own_go_out_and_in(pool, tmp_path):
    def build():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Conv1d(4, 4, 2))
        return adapted(layers, LoraConfig(r=2, target_modules=["0", "1"], bias="all"))

    run = pool.launch(any_plan(model := build()))
    weights = shaken(run, model)
    with pytest.warns(UserWarning, match="so it is in .*base_model"):
        run.export(tmp_path)
    assert_equal(first_weights(build().to("meta"), tmp_path), weights, 0, "weights")


def test_what_cannot_be_as_peft_has_it_is_refused_or_named(pool, base, tmp_path):
    lora = CONFIGS["lora"]()
    adapted(loaded(base), lora).save_pretrained(tmp_path)
    for model, weights, error, message in [
        (
            adapted(on_meta(base), LoraConfig(r=2, lora_alpha=3)),
            tmp_path,
            CheckpointError,
            "lora_alpha=8",
        ),
        (
            adapted(on_meta(base), CONFIGS["embeddings"]()),
            tmp_path,
            CheckpointError,
            "lacks .*embed",
        ),
        (on_meta(base), tmp_path, CheckpointError, "get_peft_model"),
        (
            adapted(on_meta(base), LoraConfig(init_lora_weights="eva")),
            base,
            LaunchError,
            "'eva' needs",
        ),
        (
            adapted(on_meta(base), peft.VeraConfig(r=2)),
            base,
            LaunchError,
            "vera_.* cannot be init",
        ),
        (adapted(tiny(), CONFIGS["dora"]()), base, LaunchError, "computed from other weights"),
        (
            adapted(on_meta(base), LoraConfig(layer_replication=[(1, 2), (0, 1)])),
            base,
            CheckpointError,
            "renumb",
        ),
    ]:
        with pytest.raises(error, match=message):
            first_weights(model, weights)
    lost = peft.PeftModel.from_pretrained(on_meta(base), tmp_path, is_trainable=True)
    with pytest.warns(UserWarning, match="so it starts afresh"):
        first_weights(lost, base)
    changed = adapted(on_meta(base, rms_norm_eps=0.1), lora)
    with pytest.warns(UserWarning, match="built with another rms_norm_eps"):
        pool.launch(any_plan(changed), [base, tmp_path]).export(tmp_path / "changed")
    merged = adapted(loaded(base), lora)
    merged.merge_adapter()
    with pytest.raises(CheckpointError, match="is merged or disabled"):
        pool.launch(any_plan(merged)).export(tmp_path)


def test_the_example_lies_on_its_plain_loops_curve(tmp_path):
    example = Path(__file__).parents[2] / "examples/lora.py"
    command = [sys.executable, example, "--steps", "4", "--plain", "--export", tmp_path]
    printed = subprocess.check_output(command, text=True)
    differences = list(map(float, re.findall(r"relative difference (\S+)", printed)))
    assert len(differences) == 4 and max(differences) < 1e-5
    before, after, in_peft = map(float, re.findall(r"held-out loss (\S+)", printed))
    assert after < before and in_peft == pytest.approx(after, rel=1e-5)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2**22


def test_adapters_on_a_fused_matrix_under_tensor_parallelism(pool, tmp_path):
    tiny("FalconForCausalLM", num_attention_heads=4).save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules="all-linear")
    with torch.device("meta"):
        model = peft.get_peft_model(on_meta(tmp_path / "base"), config)
    strategy = recipe(pp=2, tp=2, microbatches=2, over="LAYER")
    run = pool.launch(plan_of(model, strategy, tags={"LAYER": "**.h.*"}), tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    first = run.step(BATCH).loss
    assert first == pytest.approx(loss(base, BATCH).item(), rel=1e-5)
    run.export(tmp_path / "adapter")
    trained = loss(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), BATCH).item()
    assert first > trained == pytest.approx(run.evaluate(BATCH).loss, rel=1e-5)
