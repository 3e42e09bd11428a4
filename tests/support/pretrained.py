"""Tiny models of transformers whose files differ from their `state_dict`, and runs of them."""

import torch
import transformers

import piper
from piper.graph import ir_of
from piper.runtime.driver.initial_weights import InitialWeights
from support.plain import sgd

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
IDS = torch.randint(3, 30, (4, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "labels": IDS}


def tiny(name="LlamaForCausalLM", **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | settings)).eval()


def on_meta(folder, name="AutoModelForCausalLM", **settings):
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    with torch.device("meta"):
        return getattr(transformers, name).from_config(config).eval()


def loss(model, batch):
    return model(**batch, use_cache=False).loss


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def plan_of(model, strategy=None, optimizer=sgd, function=loss, **options):
    graph = piper.capture(function, model, BATCH, optimizer=optimizer(model), **options)
    return piper.compile(graph, strategy) if strategy else piper.compile(graph)


def any_plan(model):
    """A plan that holds the model's weights, for tests in which its forward pass does not matter."""

    def penalty(model, batch):
        trained = [p for p in model.parameters() if p.requires_grad]
        return sum(p.float().square().mean() for p in trained) * batch["labels"].float().mean()

    return plan_of(model, function=penalty)


def first_weights(model, weights):
    """What `launch` would give the workers."""
    initial = InitialWeights(ir_of(any_plan(model).graph).model, weights)
    return {key: initial._whole(key) for key, _ in model.named_parameters()}
