"""The folder that a merge or --for-inference writes, and merges made by search and watch."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from checkpoints import save
from command import ckavg, run
from manual import follow, write_script
from merge_inputs import (
    PAIR,
    SMALL,
    WEIGHT,
    factors,
    merged,
    tensors_in,
    update_of,
    write_adapter,
    write_model,
)


def test_the_output_has_the_bases_files_and_records_how_it_was_made():
    write_model("base", SMALL)
    write_adapter("base", factors(5))
    for name in (
        "LICENSE",
        "model.onnx",
        "optimizer.pt",
        "trainer_state.json",
        "tokenizer.json",
        "vocab.txt",
    ):
        Path("base", name).write_text("{}")
    write_adapter("lora", PAIR)
    Path("lora/chat_template.jinja").write_text("trained")
    assert_close(merged("lora", "--scale", -1), {**SMALL, WEIGHT: SMALL[WEIGHT] - update_of(PAIR)})
    files = {
        "LICENSE",
        "chat_template.jinja",
        "ckavg.json",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "vocab.txt",
    }
    assert set(os.listdir("out")) == files
    record = ckavg("inspect", "out")["record"]
    assert (record["base"], record["method"], record["scale"]) == ("base", "mean", -1)
    assert "into 'base'" in run("lora", "--base", "base", "-o", "out", "--dry-run").stderr


def write_lora_run():
    write_model("base", SMALL)
    for step in (1, 2, 3):
        write_adapter(f"run/checkpoint-{step}", factors(step))
    return [
        SMALL[WEIGHT] + sum(update_of(factors(n)) for n in steps) / 2 for steps in ((1, 2), (2, 3))
    ]


def test_search_and_watch_merge_into_a_base():
    means = write_lora_run()
    write_script("score.sh", 'test -f "$1/config.json" && echo 1')
    words = [
        "search",
        "run",
        "--last",
        2,
        "--base",
        "base",
        "-o",
        "best",
        "--maximize",
        "--",
        "./score.sh",
        "{}",
    ]
    assert [trial["cached"] for trial in ckavg(*words)["trials"]] == [False] * 2
    assert [trial["cached"] for trial in ckavg(*words)["trials"]] == [True] * 2
    watched = ckavg(
        "watch",
        "run",
        "--base",
        "base",
        "--save-dir",
        "out",
        "--window",
        2,
        "--poll",
        0.01,
        "--idle-exit",
        0,
    )
    assert_close([tensors_in(each["output"])[WEIGHT] for each in watched["averages"][1:]], means)
    write_model("base", {name: t + 1 for name, t in SMALL.items()})
    assert [trial["cached"] for trial in ckavg(*words)["trials"]] == [False] * 2


def test_for_inference():
    write_model("run/checkpoint-1", SMALL, 2)
    needed = [
        "tokenizer.json",
        "merges.txt",
        "modeling_toy.py",
        "generation_config.json",
        "additional_chat_templates/tools.jinja",
    ]
    for name in (
        *needed,
        "optimizer.pt",
        "rng_state_0.pth",
        "trainer_state.json",
        "training_args.bin",
        "README.md",
    ):
        Path("run/checkpoint-1", name).parent.mkdir(exist_ok=True)
        Path("run/checkpoint-1", name).write_text("{}")
    for options, weights in (["--for-inference"], 2), (["--format", "safetensors"], 1):
        ckavg("run", "--last", 1, *options, "-o", "out", "--strict")
        files = [str(path.relative_to("out")) for path in Path("out").rglob("*.*")]
        assert {name for name in files if "safetensors" not in name} == {
            *needed,
            "config.json",
            "ckavg.json",
        }
        assert len(files) == len(needed) + 2 + weights
    ckavg("run", "--last", 1, "--format", "state-dict", "-o", "weights.pt")
    assert_close(dict(torch.load("weights.pt", weights_only=True)), SMALL)


def test_a_pipeline_becomes_safetensors_part_by_part():
    for part, file, config in (
        ("unet", "diffusion_pytorch_model", {"_diffusers_version": "1"}),
        ("text", "pytorch_model", {}),
    ):
        save(f"in/{part}/{file}.bin", SMALL)
        Path(f"in/{part}/config.json").write_text(json.dumps(config))
    Path("in/model_index.json").write_text("{}")
    ckavg("in", "--format", "safetensors", "-o", "out", "--strict")
    assert_close(load_file("out/unet/diffusion_pytorch_model.safetensors"), SMALL)
    assert sorted(os.listdir("out/text")) == ["config.json", "model.safetensors"]
    assert Path("out/model_index.json").exists()


def test_the_manuals_folder_to_serve():
    write_model("run/checkpoint-1", SMALL)
    write_model("run/checkpoint-2", {name: t + 1 for name, t in SMALL.items()})
    write_model("run/checkpoint-3", {name: t + 2 for name, t in SMALL.items()})
    follow("docs/merging.md", "A folder to serve")
    assert_close(tensors_in("served"), {name: (t + 1).bfloat16() for name, t in SMALL.items()})
