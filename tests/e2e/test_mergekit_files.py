"""What `ckavg merge` makes of a file. tests/frameworks compares the results with mergekit's."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import load, save
from command import ckavg, codes, refused, run

NAMES = [
    "embed.weight",
    *(f"layers.{i}.{part}.weight" for i in range(3) for part in ("attn", "mlp")),
    "head.weight",
]
GOOD = """merge_method: linear
models:
  - model: a
    parameters:
      weight: 1e-1
  - model: b
    parameters:
      weight: [{filter: mlp, value: [0.1, 0.3]}, {filter: "*", value: 0.7}]
"""
SLERP = "merge_method: slerp\nbase_model: a\nparameters: {t: 0.5}\n"
SOURCES = "{sources: [{model: a, layer_range: [0, %d]}, {model: b, layer_range: [%d, %d]}]}"


@pytest.fixture(autouse=True)
def models(in_scratch_folder):
    for folder, value in ("a", 0.0), ("b", 8.0):
        Path(folder).mkdir()
        save_file({name: torch.full((2,), value) for name in NAMES}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text('{"num_hidden_layers": 3}')


def write(text, encoding="utf-8"):
    Path("config.yml").write_bytes(text.encode(encoding))
    return "config.yml"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (GOOD, "utf-8"),
        (GOOD.replace("\n", "\r\n"), "utf-8-sig"),
        (GOOD, "utf-16"),
        ("---\n# é\n" + GOOD, "utf-8"),
    ],
)
def test_filters_and_gradients_however_the_file_is_saved(text, encoding):
    ckavg("merge", write(text, encoding), "-o", "out", "--strict")
    found = load_file("out/model.safetensors")
    assert [found[name][0].item() for name in NAMES] == pytest.approx([7, 7, 4, 7, 16 / 3, 7, 6, 7])


def test_a_dry_run_shows_the_resolved_values():
    result = ckavg("merge", write(GOOD), "-o", "out", "--dry-run")
    weights = {name: mix["weights"] for mix in result["mixes"] for name in mix["names"]}
    assert weights["layers.1.mlp.weight"] == pytest.approx([0.1, 0.2]) and weights[
        "head.weight"
    ] == [0.1, 0.7]
    assert [item["weight"] for item in result["inputs"]] == pytest.approx([0.125, 0.875])
    shown = run("merge", "config.yml", "-o", "out", "--dry-run").stderr
    assert any(
        "0.1, 0.3" in line and "'layers.2.mlp.weight'" in line for line in shown.splitlines()
    )
    assert not Path("out").exists()


BAD = {
    "a misspelt key": (GOOD + "dtpye: float16", "Did you mean dtype?"),
    "a misspelt parameter": (GOOD + "parameters: {normalise: false}", "'normalise'"),
    "a misspelt filter": (GOOD.replace("filter: mlp", "filtre: mlp"), "'filtre'"),
    "a misspelt model's key": (GOOD.replace("parameters", "params", 1), "'params'"),
    "another method's parameter": (GOOD + "parameters: {gamma: 0.1}", "'gamma'"),
    "another method": (GOOD.replace("linear", "della"), "'della'"),
    "no method": (GOOD.replace("merge_method: linear", ""), "merge_method"),
    **{
        key: (GOOD + f"{key}: union", key)
        for key in ("tokenizer", "tokenizer_source", "chat_template", "modules")
    },
    "two slices": (SLERP + f"slices: [{SOURCES % (3, 0, 3)}, {SOURCES % (3, 0, 3)}]", "slices"),
    "shifted layers": (SLERP + f"slices: [{SOURCES % (2, 1, 3)}]", "layer_range"),
    "some of the layers": (SLERP + f"slices: [{SOURCES % (2, 0, 2)}]", "3 layers"),
    "one model for slerp": (SLERP + "models: [{model: a}]", "two models"),
    "a model twice": (GOOD.replace("model: b", "model: ./a"), "twice"),
    "a key twice": (GOOD + "merge_method: ties", "twice"),
    "no base": (GOOD.replace("linear", "ties"), "base_model"),
    "no weight": (GOOD.replace(', {filter: "*", value: 0.7}', ""), "no weight for the tensor"),
    "a word for a number": (GOOD.replace("1e-1", "heavy"), "heavy"),
    "no number": (GOOD.replace("1e-1", ".nan"), "weight"),
    "weights that cancel": (GOOD.replace("0.7", "-0.1"), "sum to 0"),
    "too dense": (
        GOOD.replace("linear", "ties") + "base_model: a\nparameters: {density: 50}",
        "density",
    ),
    "a list": ("- a\n- b", "mapping"),
    "nothing": ("", "mapping"),
    "not YAML": (GOOD + "\t{", "line"),
    "a flood of aliases": (
        GOOD
        + "x0: &x0 [1, 1]\n"
        + "".join(f"x{i + 1}: &x{i + 1} [*x{i}, *x{i}]\n" for i in range(60)),
        "aliases",
    ),
}


@pytest.mark.parametrize(("text", "named"), BAD.values(), ids=list(BAD))
def test_anything_else_is_refused_by_name(text, named):
    done = run("merge", write(text), "-o", "out")
    assert done.returncode == 1 and named in done.stderr and "config.yml" in done.stderr, (
        done.stderr
    )
    assert not Path("out").exists()


def test_what_mergekit_passes_over_gives_a_warning():
    assert codes(ckavg("merge", write(GOOD + "parameters: {density: 0.5}"), "-o", "out")) == [
        "no-effect"
    ]
    assert codes(ckavg("merge", write(GOOD.replace("mlp", "'.*mlp'")), "-o", "out")) == [
        "unmatched-pattern"
    ]


def test_the_dtype_and_parts():
    write(GOOD + "dtype: float32\nout_dtype: bfloat16\n")
    for part in ("0/2", "1/2"):
        ckavg("merge", "config.yml", "-o", "out", "--part", part)
    assert ckavg("commit", "-o", "out")["mixes"]
    assert load_file("out/model.safetensors")["head.weight"].dtype == torch.bfloat16
    assert json.loads(Path("out/ckavg.json").read_text())["method"] == "mean"
    refused("merge", "config.yml", "-o", "b", "--overwrite", kind="usage")
    refused("merge", "config.yml", "-o", "config.yml", "--format", "state-dict", kind="usage")


def test_a_run_called_merge_is_still_an_input():
    for n in (1, 3):
        save(f"merge/step_{n}.pt", {"w": torch.full((2,), 1.0 * n)})
    ckavg("merge", "--last", 2, "-o", "out.pt")
    assert load("out.pt")["w"].tolist() == [2, 2]
    assert ckavg("merge", write(GOOD), "-o", "out")["mixes"]
