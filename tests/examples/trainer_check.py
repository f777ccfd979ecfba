"""A patched model under transformers' `Trainer`. `make test-llama` installs what that needs."""

import copy
from importlib import import_module

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from support.llama import save_tiny_model
from support.llm_ops import load_part
from support.tensors import assert_same

SIZES = {"vocab_size": 211, "hidden_size": 48, "intermediate_size": 100, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def patch():
    layers = "rms_norm", "swiglu", "packed_swiglu", "geglu", "gated_linear", "rope"
    load_part(*layers, "cross_entropy", "linear_cross_entropy", dtypes=("float32", "bfloat16"))
    return import_module("llm_ops.models").patch


def losses_of(model, folder, **options):
    tokens = torch.randint(211, (20, 16), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": each, "labels": each.where(each > 60, -100)} for each in tokens]
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5}
    arguments = TrainingArguments(
        folder, use_cpu=True, logging_steps=1, report_to=[], save_strategy="no", **steps, **options
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.train()
    shapes = (each.input_shapes[1] for each in profile.events() if each.name == "aten::linear")
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return losses, [model.config.vocab_size, model.config.hidden_size] in shapes


def assert_trains_alike(patch, plain, adapted, folder, tolerance=1e-4, **options):
    """Only a head with LoRA gives its logits."""
    if adapted:
        plain = get_peft_model(plain, LoraConfig(task_type="CAUSAL_LM", target_modules=adapted))
    models = patch(copy.deepcopy(plain)), plain
    (found, has_logits), (expected, had_logits) = (
        losses_of(each, folder, **options) for each in models
    )
    assert (len(found), has_logits, had_logits) == (5, "lm_head" in adapted, True)
    assert_same(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("adapted", "is_half"),
    [([], False), (["q_proj", "up_proj"], False), (["q_proj", "lm_head"], False), ([], True)],
)
def test_it_trains_as_before_and_a_plain_head_gives_no_logits(patch, tmp_path, adapted, is_half):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", num_hidden_layers=2, **SIZES)
    plain, tolerance = AutoModelForCausalLM.from_config(config), 0.01 if is_half else 1e-4
    options = {"learning_rate": 0.01, "bf16": is_half}
    assert_trains_alike(patch, plain, adapted, tmp_path, tolerance, **options)


@pytest.mark.parametrize(("adapted", "rate"), [([], 5e-5), (["q_proj", "up_proj"], 1e-3)])
def test_a_trained_model_gives_the_same_five_losses(patch, request, tmp_path, adapted, rate):
    name = request.config.getoption("--llama") or save_tiny_model(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(name).float()
    assert_trains_alike(patch, plain, adapted, tmp_path, learning_rate=rate)
