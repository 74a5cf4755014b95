"""What lies beside a folder's weights: further weights, variants, and what gives the numbers their
meaning."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from checkpoints import load, save
from command import ckavg, codes, refused, snapshot
from formats import write_distributed, write_shards

AVERAGE = ["one", "three", "-o", "out"]


def full(value, name="w"):
    return {name: torch.full((2, 2), float(value))}


@pytest.fixture
def folders():
    values = {"one": 1, "three": 3}
    for name, value in values.items():
        os.mkdir(name)
        save_file(full(value), f"{name}/model.safetensors")
    return values.items()


def test_trained_weights_in_side_files_are_averaged(folders):
    for name, value in folders:
        save_file(full(10 * value), f"{name}/model_1.safetensors")
        save(f"{name}/extra/projector.bin", full(100 * value))
        state = {"shadow": [torch.full((2,), float(value))], "losses": torch.ones(value + 1)}
        save(f"{name}/custom_checkpoint_0.pkl", {**state, "count": torch.tensor(value)})
    assert codes(ckavg(*AVERAGE)) == []
    assert load_file("out/model_1.safetensors")["w"].eq(20).all()
    assert load("out/extra/projector.bin")["w"].eq(200).all()
    state = load("out/custom_checkpoint_0.pkl")
    assert (state["shadow"][0].tolist(), state["count"], len(state["losses"])) == ([2, 2], 1, 2)
    assert codes(ckavg(*AVERAGE, "--format", "safetensors")) == ["weights-not-averaged"]


@pytest.mark.parametrize("other", [None, full(3, "another_name"), {"w": torch.ones(3, 3)}])
def test_side_weights_that_the_inputs_do_not_share(folders, other):
    for name in ("projector.bin", "model_1.pt"):
        save(f"one/{name}", full(1))
        if other:
            save(f"three/{name}", other)
    assert sorted(codes(ckavg(*AVERAGE))) == ["weights-left-out", "weights-not-averaged"]
    assert snapshot("out/projector.bin") == snapshot("one/projector.bin")
    assert not Path("out/model_1.pt").exists()


def test_side_weights_beside_a_distributed_checkpoint():
    write_distributed(full(1), "one")
    save("one/projector.bin", full(1))
    assert codes(ckavg("one", "one/", "-o", "out", "--allow", "same-file")) == [
        "weights-not-averaged"
    ]


def test_an_optimizer_in_safetensors():
    for name, value in ("one", 1), ("three", 3):
        os.mkdir(name)
        save_file(full(value), f"{name}/weights.safetensors")
        save_file(full(value, "w.exp_avg"), f"{name}/optimizer.safetensors")
    assert ckavg(*AVERAGE)["tensors"]["averaged"] == 1
    assert snapshot("out/optimizer.safetensors") == snapshot("one/optimizer.safetensors")
    ckavg(*AVERAGE, "--drop-optimizer")
    assert sorted(os.listdir("out")) == ["ckavg.json", "weights.safetensors"]


def test_a_dangling_link_and_a_config_that_is_named_after_fsdp(folders):
    os.symlink("nowhere", "one/wandb")
    Path("one/config_fsdp.yaml").write_text("shards: 2")
    result = ckavg(*AVERAGE)
    assert [(d["code"], d["severity"]) for d in result["diagnostics"]] == [
        ("dangling-link", "note")
    ]
    assert snapshot("out/config_fsdp.yaml") == b"shards: 2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flags", [[], ["--dtype", "float16"]])
def test_a_byte_order_mark_gives_the_output_of_a_clean_file(encoding, flags):
    write_shards({**full(1), **full(2, "v")}, "one")
    Path("one/config.json").write_text('{"dtype": "float32"}')
    ckavg("one", "-o", "clean", *flags)
    for path in Path("one").glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    ckavg("one", "-o", "out", *flags)
    assert snapshot("out") == snapshot("clean")


def test_a_cast_changes_only_the_models_own_dtype(folders):
    def config(dtype):
        return {
            "dtype": dtype,
            "text_config": {"dtype": dtype, "inputs": {"dtype": "float32"}},
            "ids": {"dtype": "int64"},
            "quantization_config": {"dtype": "float32"},
        }

    Path("one/config.json").write_text(json.dumps(config("float32")))
    ckavg(*AVERAGE, "--dtype", "bfloat16")
    assert json.loads(snapshot("out/config.json")) == config("bfloat16")


def test_codes_are_known_by_the_config_whatever_they_are_called():
    for name, value in ("one", 1), ("three", 3):
        os.mkdir(name)
        tensors = {"fc.grid": torch.ones(2, 2, dtype=torch.int8), **full(value, "fc.steps")}
        save_file({**tensors, **full(value)}, f"{name}/model.safetensors")
    assert codes(ckavg(*AVERAGE)) == []
    Path("one/config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    assert "'fc.steps'" in refused(*AVERAGE, kind="unsupported")


def test_torchaos_codes():
    for name, value in ("one", 1), ("three", 3):
        tensors = {"fc._weight_qdata": torch.full((2, 2), value, dtype=torch.int8)}
        save_file({**tensors, **full(1, "fc._weight_scale")}, name)
    assert "torchao" in refused(*AVERAGE, kind="unsupported")


def tokenizer(*tokens):
    return {"model": {"vocab": {token: row for row, token in enumerate(tokens)}}}


@pytest.mark.parametrize(
    ("file", "first", "second", "code"),
    [
        ("adapter_config.json", {"lora_alpha": 2}, {"lora_alpha": 8}, "lora-scaling"),
        ("adapter_config.json", {"use_rslora": True}, {}, "lora-scaling"),
        ("adapter_config.json", {"lora_alpha": 2, "use_rslora": False}, {"lora_alpha": 2.0}, None),
        (
            "config.json",
            {"id2label": {0: "a", 1: "b"}},
            {"id2label": {0: "b", 1: "a"}},
            "label-order",
        ),
        ("config.json", {"id2label": {0: "NEG"}}, {"id2label": {0: "neg"}}, None),
        ("config.json", {"id2label": {0: "LABEL_0"}}, {"id2label": {0: "neg"}}, None),
        ("config.json", {"tie_word_embeddings": True}, {"tie_word_embeddings": False}, "tied-head"),
        ("tokenizer.json", tokenizer("a", "b"), tokenizer("b", "a"), "vocabulary"),
        ("tokenizer.json", tokenizer("a", "b"), {**tokenizer("a", "b"), "padding": 8}, None),
        ("tokenizer/vocab.json", {"a": 0, "b": 1}, {"a": 1, "b": 0}, "vocabulary"),
        ("vocab.txt", "a\nb\n", "b\na\n", "vocabulary"),
        ("vocab.txt", "a\nb\n", "\ufeffa\r\nb", None),
        ("spiece.model", "one model", "another", "vocabulary"),
    ],
)
def test_what_gives_the_numbers_their_meaning(folders, file, first, second, code):
    for path, content in (Path("one", file), first), (Path("three", file), second):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    assert codes(ckavg(*AVERAGE)) == ([code] if code else [])


def test_labels_within_a_pickle():
    for name, classes in ("one", ["cat", "dog"]), ("three", ["dog", "cat"]):
        save(name, {"model": full(1), "classes": classes})
    assert codes(ckavg(*AVERAGE)) == ["label-order"]


@pytest.mark.parametrize("config", [{}, {"a": 1}, {"tie_word_embeddings": True}])
def test_a_broken_tie_is_broken_in_the_config_too(config):
    weight = torch.ones(2, 2)
    save("one/pytorch_model.bin", {"embed.weight": weight, "lm_head.weight": weight})
    save("three/pytorch_model.bin", {**full(3, "embed.weight"), **full(5, "lm_head.weight")})
    Path("one/config.json").write_text(json.dumps(config))
    assert codes(ckavg(*AVERAGE)) == ["tied-head"]
    assert json.loads(snapshot("out/config.json")) == {**config, "tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(None, {"format": "pt"}), ({"ss_epoch": "3", "sshs_model_hash": "ab"}, {"ss_epoch": "3"})],
)
def test_the_metadata_is_true_of_the_output(stored, expected):
    save_file(full(1), "one", stored)
    ckavg("one", "-o", "out")
    metadata = safe_open("out", "pt").metadata()
    assert metadata.pop("ckavg") and metadata == expected


def test_float4_becomes_what_the_library_writes():
    packed = torch.arange(8, dtype=torch.uint8).view(2, 4)
    save("one", {**full(1), "frozen": packed.view(torch.float4_e2m1fn_x2)})
    ckavg("one", "-o", "out.safetensors")
    assert load_file("out.safetensors")["frozen"].view(torch.uint8).equal(packed)
