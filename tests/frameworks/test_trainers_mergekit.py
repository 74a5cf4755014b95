"""`ckavg merge` and --method against the real mergekit, in float32."""

import copy
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file
from torch.testing import assert_close

from command import ckavg, codes
from manual import follow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
    }
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    base.save_pretrained(folder / "base")
    shared = [torch.randn_like(parameter) for parameter in base.parameters()]
    for name in "abc":
        tuned = copy.deepcopy(base)
        for parameter, common in zip(tuned.parameters(), shared):
            parameter.data += 0.004 * (common + torch.randn_like(parameter))
        tuned.model.norm.weight.data = base.model.norm.weight.data + (
            0.1 * shared[-2] if name == "a" else 0
        )
        tuned.save_pretrained(folder / name)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(folder / "lora")
    return folder


@pytest.fixture(autouse=True)
def beside_the_models(models, in_scratch_folder):
    for folder in models.iterdir():
        Path(folder.name).symlink_to(folder)


def tensors_in(folder):
    return {
        name: t
        for file in Path(folder).glob("*.safetensors")
        for name, t in load_file(file).items()
    }


def merge_with_both(text):
    Path("config.yml").write_text(text)
    result = ckavg("merge", "config.yml", "-o", "ours")
    assert codes(result) == [], result["warnings"]
    config = MergeConfiguration.model_validate(yaml.safe_load(text))
    options = MergeOptions(
        copy_tokenizer=False, write_model_card=False, quiet=True, lora_merge_cache="cache"
    )
    run_merge(config, os.path.abspath("theirs"), options)
    return tensors_in("ours"), tensors_in("theirs")


WEIGHED = """
models:
  - {model: a, parameters: {weight: 0.7%s}}
  - {model: b, parameters: {weight: -0.2%s}}
  - {model: c, parameters: {weight: [0.1, 0.9, 0.4]%s}}
"""
PLAIN = WEIGHED % ("", "", "")
SPARSE = WEIGHED % (
    ", density: 0.3",
    ", density: [1, 0.5, 0]",
    ", density: [{filter: mlp, value: 0.6}]",
)
THREE = "models: [{model: a}, {model: b}, {model: c}]\n"
BASE = "base_model: base\n"
SLICE = (
    "slices: [{sources: [{model: a, layer_range: [0, 4]}, {model: b, layer_range: [0, 4]}]%s}]\n"
)
FILTERS = "{t: [{filter: attn, value: [0, 0.6, 1]}, {filter: mlp, value: [1, 0]}, {value: 4e-1}]}"
FILES = {
    "linear": ("linear", PLAIN),
    "linear, unscaled": ("linear", PLAIN + "parameters: {normalize: false}"),
    "linear with a base": ("linear", PLAIN + BASE + "parameters: {weight: 2}"),
    "task_arithmetic": ("task_arithmetic", PLAIN + BASE),
    "task_arithmetic, scaled": (
        "task_arithmetic",
        PLAIN + BASE + "parameters: {normalize: true, lambda: [-1, 2]}",
    ),
    "slerp": ("slerp", "models: [{model: a}, {model: b}]\nbase_model: b\nparameters: {t: 0.3}"),
    "slerp of a slice": ("slerp", SLICE % "" + "base_model: a\nparameters: " + FILTERS),
    "a slice's own t": (
        "slerp",
        SLICE % ", parameters: {t: [{filter: mlp, value: 1.2}]}"
        + "base_model: a\nparameters: {t: 0.1}",
    ),
    "model_stock": ("model_stock", THREE + BASE),
    "model_stock by row": ("model_stock", THREE + BASE + "parameters: {filter_wise: true}"),
    "ties": ("ties", SPARSE + BASE + "parameters: {density: 0.8, int8_mask: true}"),
    "ties, rescaled": (
        "ties",
        SPARSE + BASE + "parameters: {normalize: false, rescale: true, lambda: 0.5}",
    ),
    "ties, base listed": ("ties", SPARSE + "  - {model: base}\n" + BASE),
    "dare_linear of all": ("dare_linear", PLAIN + BASE),
    "dare_ties of all": ("dare_ties", PLAIN + BASE),
    "an adapter first": (
        "ties",
        "models: [{model: a+lora}, {model: base+lora}]\n"
        + BASE
        + "parameters: {weight: 1, density: 0.5}",
    ),
    "a base with an adapter": ("task_arithmetic", PLAIN + "base_model: base+lora"),
    "an alias": (
        "linear",
        "models: [{model: a, parameters: &p {weight: [1, 2]}}, {model: b, parameters: *p}]",
    ),
}


@pytest.mark.parametrize(("method", "text"), FILES.values(), ids=list(FILES))
def test_mergekit_agrees(method, text):
    ours, theirs = merge_with_both(f"merge_method: {method}\ndtype: float32\n{text}\n")
    assert set(ours) == set(theirs)
    # Of changes that are equal in size at TIES's threshold, mergekit keeps any.
    differing = [
        (~torch.isclose(ours[name], theirs[name], atol=1e-6, rtol=1e-5)).sum() for name in ours
    ]
    assert sum(differing) <= (4 if method == "ties" else 0), dict(zip(ours, differing))


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_dare_agrees_statistically(method):
    models = "models: [{model: a}, {model: b}]\nparameters: {weight: 0.6, density: 0.3}\n"
    base = tensors_in("base")
    ours, theirs = (
        torch.cat([(found[name] - base[name]).flatten() for name in base])
        for found in merge_with_both(f"merge_method: {method}\n{BASE}{models}")
    )
    mean = torch.cat(
        [(tensors_in("a")[n] + tensors_in("b")[n] - 2 * base[n]).flatten() for n in base]
    )
    for figure in (
        lambda d: (d != 0).float().mean(),
        lambda d: d.abs().mean(),
        torch.std,
        mean.dot,
    ):
        assert figure(ours).item() == pytest.approx(figure(theirs).item(), rel=0.04)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            "a b --method slerp --weights 3,1",
            "slerp\nbase_model: a\nmodels: [{model: b}]\nparameters: {t: 0.25}",
        ),
        ("a b c --base base --method model-stock", "model_stock\n" + THREE + BASE),
        (
            "a b c --base base --scale -2",
            "task_arithmetic\n"
            + THREE
            + BASE
            + "parameters: {weight: 1, normalize: true, lambda: -2}",
        ),
        (
            "a b c --base base --method ties --density 0.4",
            "ties\n" + THREE + BASE + "parameters: {weight: 1, density: 0.4}",
        ),
        (
            "a b --weights 1,3 --weights-for mlp=1,0 --weights-for proj=2,1",
            "linear\nmodels:\n"
            "- {model: a, parameters: {weight: "
            "[{filter: mlp, value: 1}, {filter: proj, value: 2}, {value: 1}]}}\n"
            "- {model: b, parameters: {weight: "
            "[{filter: mlp, value: 0}, {filter: proj, value: 1}, {value: 3}]}}",
        ),
    ],
)
def test_the_options_mean_what_a_file_does(options, text):
    ckavg(*options.split(), "-o", "by-options", "--strict")
    assert_close(
        tensors_in("by-options"), merge_with_both("merge_method: " + text)[1], atol=1e-6, rtol=1e-5
    )


def test_the_manuals_examples():
    for name, model in ("math", "a"), ("code", "b"), ("chat", "c"):
        Path(name).symlink_to(model)
    follow("docs/merging.md", "Fine-tunes of one base")
    follow("docs/merging.md", "mergekit's files")
    ours, theirs = merge_with_both(Path("ties.yml").read_text().replace("bfloat16", "float32"))
    assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    found = transformers.AutoModelForCausalLM.from_pretrained("merged", dtype="auto").state_dict()
    assert_close(found, {name: tensor.bfloat16() for name, tensor in ours.items()}, atol=0, rtol=0)
