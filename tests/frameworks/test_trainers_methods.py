"""Exact LoRA against PEFT, post-hoc EMA against ema-pytorch, and WiSE-FT on published models."""

import re
import shutil

import ema_pytorch
import huggingface_hub
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from checkpoints import load
from command import ckavg, codes, refused

TOKENS = torch.arange(4 * 8).view(4, 8) % 29


def base_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_bias=True,
        mlp_bias=True,
    )
    return transformers.LlamaForCausalLM(config)


def take_steps(model, count, rate, **inputs):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(count):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()


def train_adapter(seed, **settings):
    base = base_model()
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], **settings})
    model = peft.get_peft_model(base, config)
    take_steps(model, 5, 0.02, input_ids=TOKENS, labels=TOKENS)
    model.save_pretrained(f"seed{seed}")
    return f"seed{seed}"


def merged(adapter):
    return peft.PeftModel.from_pretrained(base_model(), adapter).merge_and_unload().state_dict()


EMBEDDINGS = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
PATTERNS = {"rank_pattern": {"layers.0.mlp.up_proj": 5}, "alpha_pattern": {r"1\..*q_proj": 3}}
SOUPS = {
    "alike": [{}, {}, {}],
    "ranks and alphas": [{"r": 1}, {"r": 4, "lora_alpha": 32}, {"r": 3, "lora_alpha": 1}],
    "rslora": [{"use_rslora": True}, {"use_rslora": True, "r": 4}, {}],
    "patterns": [PATTERNS, {}, {**PATTERNS, "use_rslora": True}],
    "embeddings and whole modules": [EMBEDDINGS, {**EMBEDDINGS, "r": 3}, EMBEDDINGS],
    "bias": [{"lora_bias": True, "lora_alpha": alpha} for alpha in (2, 4, 8)],
}


@pytest.mark.parametrize("soup", SOUPS)
def test_exact_lora_gives_the_mean_of_the_merged_models(soup):
    adapters = [train_adapter(seed, **settings) for seed, settings in enumerate(SOUPS[soup], 1)]
    assert codes(ckavg(*adapters, "-o", "soup", "--lora", "exact", "--weights", "5,2,3")) == []
    models = [merged(adapter) for adapter in adapters]
    expected = {n: sum(w * m[n] for w, m in zip([0.5, 0.2, 0.3], models)) for n in models[0]}
    assert_close(merged("soup"), expected, rtol=0, atol=1e-6)


def test_peft_loads_an_exact_adapter_that_keeps_some_of_the_donors_modules():
    adapters = [train_adapter(1, **PATTERNS, use_rslora=True), train_adapter(2), train_adapter(3)]
    files = [f"{adapter}/adapter_model.safetensors" for adapter in adapters]
    options = ["--lora", "exact", "--weights", "1,0,3", "--exclude", "up_proj"]
    assert codes(ckavg(*files, "-o", "soup", *options)) == []
    donor, other = merged(adapters[0]), merged(adapters[2])
    expected = {n: t if "up_proj" in n else (t + 3 * other[n]) / 4 for n, t in donor.items()}
    assert_close(merged("soup"), expected, rtol=0, atol=1e-6)


def test_the_error_of_averaged_factors_is_the_true_one():
    adapters = [train_adapter(seed) for seed in (1, 2)]
    result = ckavg(*adapters, "-o", "soup")
    (warning,) = [item for item in result["diagnostics"] if item["code"] == "lora-factors"]
    base, found, one, two = (
        torch.cat([tensor.flatten() for tensor in state.values()]).double()
        for state in [base_model().state_dict(), *map(merged, ["soup", *adapters])]
    )
    error = (found - (one + two) / 2).norm() / ((one + two) / 2 - base).norm()
    said = float(re.search(r"([\d.]+)%", warning["message"])[1])
    assert said == pytest.approx(100 * error.item(), abs=0.01)


def test_dora_is_refused_by_name():
    adapters = [train_adapter(seed, use_dora=True) for seed in (1, 2)]
    assert "DoRA" in refused(*adapters, "-o", "soup", "--lora", "exact", kind="unsupported")


def test_post_hoc_ema():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    averages = ema_pytorch.PostHocEMA(
        model,
        sigma_rels=(0.05, 0.28),
        update_every=1,
        checkpoint_every_num_steps=20,
        checkpoint_folder="snapshots",
        checkpoint_dtype=torch.float32,
    )
    for _ in range(60):
        model.weight.data += 0.003 * torch.randn(8, 8)
        averages.update()
    expected = averages.synthesize_ema_model(sigma_rel=0.15)

    # ema-pytorch does not scale the weights to sum to 1.
    options = ["--weighting", "posthoc:0.15", "--input-widths", "0.05,0.28", "--no-normalize"]
    assert codes(ckavg("snapshots", "-o", "out.pt", *options)) == []
    found = ema_pytorch.KarrasEMA(model, sigma_rel=0.15)
    found.load_state_dict(load("out.pt"))
    assert_close(found.ema_model.state_dict(), expected.ema_model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind", "new_tokens"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", 0),  # No prefix.
        ("google-bert/bert-base-uncased", "SequenceClassification", 0),  # "gamma" and "beta".
        ("distilbert/distilgpt2", "CausalLM", 3),
    ],
)
def test_wise_ft_with_a_published_model(name, kind, new_tokens):
    base = huggingface_hub.snapshot_download(
        name, local_dir="base", allow_patterns=["config.json", "model.safetensors"]
    )
    load_model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    model = load_model(base)
    before = {n: t.clone() for n, t in model.state_dict().items() if "classifier" not in n}
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    take_steps(model, 1, 1e-4, input_ids=TOKENS, labels=TOKENS if new_tokens else TOKENS[:, 0] % 2)
    model.save_pretrained("tuned")

    assert codes(ckavg("tuned", base, "-o", "wise", "--align", "--weights", "0.75,0.25")) == []
    wise, report = load_model("wise", output_loading_info=True)
    assert not any(report.values())
    tuned = model.state_dict()
    for key, found in wise.state_dict().items():
        expected, rows = tuned[key].clone(), len(before.get(key, []))
        if rows:
            expected[:rows] = 0.75 * expected[:rows] + 0.25 * before[key]
        assert_close(found, expected, rtol=2e-7, atol=1e-8)
    for folder in ("base", "tuned", "wise"):
        shutil.rmtree(folder)  # They are large, and the disk may be small.
