"""Adapters and added weights merged into a base: their spellings, and what is refused."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from checkpoints import assert_same
from command import ckavg, codes, refused, run
from merge_inputs import (
    PAIR,
    SMALL,
    WEIGHT,
    factors,
    merged,
    normal,
    tensors_in,
    update_of,
    write_adapter,
    write_model,
)


def test_new_rows_are_the_mean_of_the_inputs_that_have_them():
    for folder, rows, value in ("base", 2, 0), ("a", 3, 4), ("b", 4, 8), ("c", 2, 0):
        write_model(
            folder, {"embed_tokens.weight": torch.full((rows, 2), 1.0 * value)}, vocab_size=rows
        )
    assert merged("a", "b", "c", "--scale", 0.5)["embed_tokens.weight"][:, 0].tolist() == [
        2,
        2,
        6,
        8,
    ]
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == 4
    ckavg("b", "a", "c", "--align", "--missing", "mean", "-o", "mean", "--strict")
    assert tensors_in("mean")["embed_tokens.weight"][:, 0].tolist() == [4, 4, 6, 8]


def test_a_saved_module_that_the_base_lacks_is_added():
    write_model("base", SMALL)
    added = {"extra.inner.weight": normal(2, 3, 3)}
    write_adapter("lora", {**PAIR, **added}, modules_to_save=["extra"])
    assert_close(merged("lora"), {**SMALL, WEIGHT: SMALL[WEIGHT] + update_of(PAIR), **added})


def test_an_untied_head_needs_a_config():
    write_model("base", {**SMALL, "wte.weight": normal(2, 6, 5)}, tie_word_embeddings=True)
    write_adapter("lora", factors(1, "lm_head"))
    words = ["lora", "--base", "base/model.safetensors", "-o"]
    assert codes(ckavg(*words, "out.safetensors")) == ["configs-differ"]
    assert codes(ckavg(*words, "out/")) == []
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False
    assert_close(tensors_in("out")["lm_head.weight"], normal(2, 6, 5) + update_of(factors(1)))
    merged(write_adapter("other", PAIR), "--exclude", "lm_head", warnings=["unmatched-pattern"])


def test_a_head_whose_name_is_a_guess_gets_a_warning():
    table = normal(2, 6, 5)
    write_model("base", {**SMALL, "wte.weight": table}, auto_map={"AutoModel": "own.Model"})
    write_adapter("lora", {**PAIR, "wte.weight": 2 * table}, modules_to_save=["wte"])
    assert_same(merged("lora", warnings=["tied-head"])["lm_head.weight"], table)
    write_adapter("unknown", {**PAIR, "out.weight": 2 * table}, modules_to_save=["out"])
    assert "lm_head.weight" not in merged("unknown", warnings=["tied-head"])


@pytest.mark.parametrize(
    ("config", "warnings"),
    [
        ({"tie_word_embeddings": False}, []),
        ({"text_config": {"tie_word_embeddings": False}}, ["tied-head"]),
        ({"tie_word_embeddings": False, "is_encoder_decoder": True}, ["tied-head"]),
    ],
)
def test_trained_tokens_beside_a_head_that_peft_may_have_tied(config, warnings):
    tables = {"wte.weight": normal(1, 6, 5), "lm_head.weight": normal(2, 6, 5)}
    write_model("base", {**SMALL, **tables}, **config)
    rows = {"wte.token_adapter.trainable_tokens_delta": normal(3, 1, 5)}
    write_adapter("lora", {**PAIR, **rows}, trainable_token_indices=[4])
    found = merged("lora", warnings=warnings)
    assert found["wte.weight"][4].equal(normal(3, 1, 5)[0])
    assert found["lm_head.weight"].equal(tables["lm_head.weight"])


def test_the_head_is_tied_to_the_embedding_of_text():
    """Gemma 3n's files have the embeddings of audio and of images first."""
    tables = {"model.embed_audio.embedding.weight": normal(1, 6, 5)}
    tables["model.language_model.embed_tokens.weight"] = normal(2, 6, 5)
    write_model("base", tables, text_config={"model_type": "gemma3n_text"})
    write_adapter("lora", factors(1, "lm_head"))
    assert_close(merged("lora")["lm_head.weight"], normal(2, 6, 5) + update_of(factors(1)))


def test_a_bias_under_both_of_berts_names_keeps_one_value():
    """Files from before safetensors have every tied name."""
    table, bias = normal(1, 6, 5), normal(2, 6)
    head = {"cls.predictions.decoder.weight": table, "cls.predictions.decoder.bias": bias}
    rest = {"word_embeddings.weight": table.clone(), "cls.predictions.bias": bias.clone()}
    write_model("base", {**SMALL, **head, **rest})
    trained = {name: 2 * tensor for name, tensor in head.items()}
    write_adapter("lora", {**PAIR, **trained}, modules_to_save=["decoder"])
    found = merged("lora")
    expected = {**rest, **trained, "cls.predictions.bias": 2 * bias}
    assert_close({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("settings", "kind", "said"),
    [
        ("[1", "corrupt", "lora_adapter_metadata"),
        ('{"unet.r": 2, "unet.lora_alpha": 2}', "unsupported", "nothing gives a scale"),
        ('{"r": 3, "lora_alpha": 2}', "mismatch", "the rank 3"),
        ('{"r": 2, "lora_alpha": 2, "init_lora_weights": "pissa"}', "unsupported", "PiSSA"),
    ],
)
def test_the_config_in_a_diffusers_file_must_fit(settings, kind, said):
    write_model("base", SMALL)
    save_file(PAIR, "lora.safetensors", {"lora_adapter_metadata": settings})
    assert said in refused("lora.safetensors", "--base", "base", "-o", "out", kind=kind)


def test_kohyas_spelling_into_a_pipeline():
    unet = {
        "down.0.attn1.to_q.weight": normal(0, 6, 5),
        "down.0.conv.weight": normal(1, 6, 5, 3, 3),
    }
    text = {"text_model.layers.0.q_proj.weight": normal(2, 6, 5)}
    for part, tensors in ("unet", unet), ("text_encoder", text), ("text_encoder_2", text):
        write_model(f"base/{part}", tensors)
    Path("base/model_index.json").write_text("{}")
    down, up, kernel = normal(3, 2, 5), normal(4, 6, 2), normal(5, 2, 5, 3, 3)
    pairs = {
        "unet_down_0_attn1_to_q": (down, up),
        "unet_down_0_conv": (kernel, up[:, :, None, None]),
        "te2_text_model_layers_0_q_proj": (down, up),
    }
    adapter = {
        f"lora_{module}.lora_{side}.weight": t.clone()
        for module, pair in pairs.items()
        for side, t in zip(("down", "up"), pair)
    }
    save_file({**adapter, "lora_unet_down_0_conv.alpha": torch.tensor(1.0)}, "lora.safetensors")
    merged("lora.safetensors")
    updates = [up @ down, 0.5 * (up @ kernel.flatten(1)).view(6, 5, 3, 3)]
    assert_close(
        tensors_in("out/unet"),
        {name: t + update for (name, t), update in zip(unet.items(), updates)},
    )
    assert_close(
        tensors_in("out/text_encoder_2"), {name: t + up @ down for name, t in text.items()}
    )
    assert_same(tensors_in("out/text_encoder"), text)


def test_mlx_lms_spelling():
    base = {"model.q_proj.weight": normal(0, 5, 5), "model.embed_tokens.weight": normal(1, 5, 5)}
    write_model("base", base, tie_word_embeddings=False)
    a, b, sizes = normal(2, 5, 2), normal(3, 2, 5), normal(4, 5)
    Path("lora").mkdir()
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 20}}
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    pairs = {
        name.replace("weight", side): t.clone()
        for name in base
        for side, t in (("lora_a", a), ("lora_b", b))
    }
    save_file(pairs, "lora/adapters.safetensors")
    expected = dict(
        zip(base, (t + 20 * update for t, update in zip(base.values(), ((a @ b).T, a @ b))))
    )
    assert_close(merged("lora"), expected)
    save_file(
        {**pairs, **{name.replace("weight", "m"): sizes.clone() for name in base}},
        "lora/0000100_adapters.safetensors",
    )
    found = merged("lora/0000100_adapters.safetensors")
    assert_close(
        found, {name: t * (sizes / t.norm(dim=1))[:, None] for name, t in expected.items()}
    )


A_NAME, B_NAME = PAIR
UNMERGEABLE = {
    "no place": (factors(1, "layers.7.q_proj"), {}, "layers.7.q_proj.lora_A"),
    "one of two has no place": (
        {**PAIR, **factors(1, "vision_tower.layers.0.q_proj")},
        {},
        "vision_tower",
    ),
    "one place for two": ({**PAIR, **factors(1, "model.layers.0.q_proj")}, {}, "both change"),
    "another shape": (factors(1, rows=7), {}, A_NAME),
    "a lone A": ({A_NAME: PAIR[A_NAME]}, {}, A_NAME),
    "a lone B": ({B_NAME: PAIR[B_NAME]}, {}, B_NAME),
    "another rank": (PAIR, {"r": 4}, "rank"),
    "integers": ({name: t.int() for name, t in PAIR.items()}, {}, A_NAME),
    "a stray": ({**PAIR, "layers.0.gate.weight": normal(2, 3)}, {}, "layers.0.gate.weight"),
    "a stray at the top": ({**PAIR, "gate.weight": normal(2, 3)}, {}, "gate.weight"),
    "a third factor": (
        {**PAIR, "layers.0.q_proj.lora_mid.weight": normal(2, 2, 2)},
        {},
        "lora_mid",
    ),
    "no bias to add to": ({**PAIR, "layers.0.q_proj.lora_B.bias": normal(2, 6)}, {}, "lora_B.bias"),
    "no magnitudes": (PAIR, {"use_dora": True}, "magnitudes"),
    "too few magnitudes": (
        {**PAIR, "layers.0.q_proj.lora_magnitude_vector": normal(2, 4)},
        {},
        "lora_magnitude_vector",
    ),
    "a token past the table": (
        {"layers.0.q_proj.token_adapter.trainable_tokens_delta": normal(2, 1, 5)},
        {"trainable_token_indices": [6]},
        "trainable_tokens_delta",
    ),
    "no scale": (PAIR, {"lora_alpha": None}, "lora_alpha"),
    "a rank of 0": ({A_NAME: normal(0, 0, 5), B_NAME: normal(0, 6, 0)}, {"r": 0}, A_NAME),
    **{
        start: (PAIR, {"init_lora_weights": start}, start)
        for start in ("corda", "loftq", "lora_ga", "new")
    },
    **{
        key: (PAIR, {key: {"x": 1}}, key)
        for key in ("arrow_config", "use_qalora", "use_bdlora", "kasa_config")
    },
}


@pytest.mark.parametrize(
    ("tensors", "config", "named"), UNMERGEABLE.values(), ids=list(UNMERGEABLE)
)
def test_every_tensor_is_used_once_or_the_merge_is_refused(tensors, config, named):
    write_model("base", SMALL)
    done = run(write_adapter("lora", tensors, **config), "--base", "base", "-o", "out")
    assert done.returncode == 1 and named in done.stderr and not os.path.exists("out"), done.stderr


def test_a_name_that_fits_two_places_needs_a_rename():
    write_model(
        "base", {f"{part}.{WEIGHT}": normal(0, 6, 5) for part in ("model", "language_model")}
    )
    write_adapter("lora", PAIR)
    assert "--rename" in refused("lora", "--base", "base", "-o", "out", kind="mismatch")
    found = merged("lora", "--rename", "layers=language_model.layers")
    assert_close(found[f"language_model.{WEIGHT}"], found[f"model.{WEIGHT}"] + update_of(PAIR))


@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
def test_a_quantised_base_is_refused(key):
    write_model("base", SMALL, **{key: {"bits": 4}})
    assert "16-bit" in refused(
        write_adapter("lora", PAIR), "--base", "base", "-o", "out", kind="unsupported"
    )


def test_a_base_listed_beside_its_adapter_is_pointed_to_base():
    write_model("base", SMALL)
    write_adapter("lora", PAIR)
    for inputs in ("base", "lora"), ("lora", "base"):
        assert "--base base" in refused(*inputs, "-o", "out", kind="mismatch")
    assert "adapter" in refused("base", "--base", "lora", "-o", "out", kind="mismatch")
    assert "--base" in refused(
        "lora", write_adapter("b", factors(2)), "--method", "slerp", "-o", "out", kind="unsupported"
    )
