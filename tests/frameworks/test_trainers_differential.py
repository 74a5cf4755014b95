"""PEFT and transformers load a sample of the outputs that tests/differential draws.

That test reads outputs with its own code. Here the real loaders confirm that an output's config
and tensors fit together, and that they mean what the reference model takes them to mean.
"""

import itertools

import peft
import torch
import transformers
from torch.testing import assert_close

from draws import draw_for
from families import EMBEDDING, HEAD, LLAMA_CONFIG, RunCache
from reference import is_weights_only
from reference_adapters import modules_of
from routes import Execution


def outputs(family, wanted, count, folder, monkeypatch):
    """Yields the `Execution` of the first `count` draws that give a model folder in float32."""
    cache, found = RunCache(folder / "inputs"), 0
    for draw in map(draw_for, range(50_000)):
        if draw.family.name != family or draw.command not in ("average", "search"):
            continue
        if is_weights_only(draw) or not wanted(draw) or "float8" in draw.get("--dtype", ""):
            continue
        (folder / str(draw.seed)).mkdir(parents=True)
        monkeypatch.chdir(folder / str(draw.seed))
        print(f"seed {draw.seed}")
        if draw.get("--base"):
            draw.base = cache.base(draw.family, draw.variant)
        execution = Execution(draw, cache.runs(draw.family, draw.variant))
        if execution.run() == "compared":
            yield execution
            found += 1
            if found == count:
                return
    raise AssertionError(f"only {found} draws gave an output")


def assert_near(found, expected, dtype):
    """Allows a few roundings to `dtype`, since a product of rounded factors may cancel."""
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    allowed = 8 * eps * max(1, expected.abs().max().item())
    assert_close(found.double(), expected.double(), rtol=0, atol=allowed)


def test_transformers_loads_the_expected_weights(tmp_path, monkeypatch):
    for execution in itertools.chain(
        outputs("llama", lambda draw: True, 20, tmp_path / "llama", monkeypatch),
        outputs(
            "peft",
            lambda draw: draw.get("--base") and not draw.get("--method"),
            8,
            tmp_path / "merged",
            monkeypatch,
        ),
    ):
        model, report = transformers.LlamaForCausalLM.from_pretrained(
            execution.output, output_loading_info=True
        )
        assert not any(report.values())
        values = execution.expected.sets[""]
        for name, tensor in model.state_dict().items():
            value = values[EMBEDDING if name == HEAD and HEAD not in values else name]
            assert_near(tensor, value.numbers, tensor.dtype)


def base_model():
    settings = {key: value for key, value in LLAMA_CONFIG.items() if key != "model_type"}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=7, **settings))


def test_peft_applies_the_expected_updates(tmp_path, monkeypatch):
    def is_exact(draw):
        return draw.get("--lora") == "exact"

    def leaves_a_module_out(draw):
        return is_exact(draw) and bool(draw.get("--exclude"))

    def averages_factors(draw):
        return not is_exact(draw) and not draw.get("--base")

    samples = [(is_exact, 25), (leaves_a_module_out, 8), (averages_factors, 5)]
    for execution in itertools.chain.from_iterable(
        outputs("peft", wanted, count, tmp_path / wanted.__name__, monkeypatch)
        for wanted, count in samples
    ):
        expected = execution.expected
        if expected.container != "peft":
            continue
        model = peft.PeftModel.from_pretrained(base_model(), execution.output)
        tensors = {name: value.numbers for name, value in expected.sets[""].items()}
        updates = modules_of(tensors, expected.donor.config)
        updates = {name: module.update() for name, module in updates.items()}
        updates |= {name: update.numbers for name, update in expected.updates.items()}
        assert len(updates) == 3
        dtype = next(iter(expected.donor.sets[""].values())).dtype
        dtype = getattr(torch, execution.draw.get("--dtype", ""), dtype)
        for name, update in updates.items():
            found = model.get_submodule(name).get_delta_weight("default")
            found = found.T if "embed_tokens" in name else found
            assert_near(found, update, dtype if dtype.is_floating_point else torch.float32)
