"""A base with its fine-tune, and adapters in single files."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from checkpoints import assert_same, load, save, sequential_mean
from command import ckavg, codes, refused


def body(seed, prefix="", vocabulary=6, norm=("weight", "bias")):
    torch.manual_seed(seed)
    shapes = {"word_embeddings.weight": (vocabulary, 4), "dense.weight": (4, 4), "dense.bias": (4,)}
    shapes |= {f"LayerNorm.{name}": (4,) for name in norm}
    return {prefix + name: 1 + 0.01 * torch.randn(shape) for name, shape in shapes.items()}


def write(tuned, base):
    return save("tuned.pt", tuned), save("base.pt", base)


def test_a_prefix_old_names_a_new_head_and_more_tokens():
    base = body(0, norm=("gamma", "beta")) | {"cls.predictions.bias": torch.ones(6)}
    tuned = body(1, "bert.", vocabulary=8) | {"classifier.weight": torch.randn(2, 4)}
    paths = write(tuned, base)
    assert "--align" in refused(*paths, "-o", "out.pt", kind="mismatch")

    result = ckavg(*paths, "-o", "out.pt", "--align")
    assert codes(result) == []
    said = " ".join(item["message"] for item in result["diagnostics"])
    assert all(word in said for word in ("classifier.weight", "cls.predictions.bias", "2 rows"))
    expected = dict(tuned)
    for name, theirs in zip(list(tuned)[:-1], base.values()):
        rows = len(theirs)
        shared = sequential_mean([tuned[name][:rows], theirs])
        expected[name] = torch.cat([shared, tuned[name][rows:]])
    assert_same(load("out.pt"), expected)


@pytest.mark.parametrize(
    "tuned", [body(1) | {"classifier.weight": torch.ones(2, 4)}, body(1, vocabulary=8)]
)
def test_what_was_trained_is_never_dropped_in_silence(tuned):
    paths = write(tuned, body(0))[::-1]
    assert codes(ckavg(*paths, "-o", "out.pt", "--align")) == ["partly-aligned"]
    assert codes(ckavg(*paths, "-o", "out.pt", "--align", "--metadata-from", "last")) == []
    assert [t.shape for t in load("out.pt").values()] == [t.shape for t in tuned.values()]


def test_align_does_not_force_other_models_together():
    paths = write(body(1), {"a.weight": torch.ones(4), "b.weight": torch.ones(4)})
    assert "--align" not in refused(*paths, "-o", "out.pt", kind="mismatch")
    assert "--rename" in refused(*paths, "-o", "out.pt", "--align", kind="mismatch")
    paths = write(body(1) | {"dense.weight": torch.ones(5, 4)}, body(0))
    assert "dense.weight" in refused(*paths, "-o", "out.pt", "--align", kind="mismatch")
    paths = write(body(1), body(0, "student.") | body(2, "teacher."))
    assert "as well" in refused(*paths, "-o", "out.pt", "--align", kind="mismatch")


def test_rename():
    tuned, base = body(1), body(0)
    paths = write(tuned, {name.replace("dense.", "fc_"): t for name, t in base.items()})
    assert codes(ckavg(*paths, "-o", "out.pt", "--rename", r"fc_(\w+)=dense.$1")) == []
    assert_same(load("out.pt"), {n: sequential_mean([tuned[n], base[n]]) for n in tuned})
    assert "both" in refused(*paths, "-o", "x", "--rename", "fc_.*=one", kind="mismatch")
    refused(*paths, "-o", "x", "--rename", "fc_", kind="usage")


def test_two_tensors_of_one_name_are_never_mixed_up():
    def state(value):
        return {"a.w": torch.full((2,), value), "a": {"w": torch.full((2,), 10 * value)}}

    paths = write({"model": state(1.0)}, {"model": state(3.0)})
    assert "a.w" in refused(*paths, "-o", "out.pt", kind="unsupported")


def kohya(seed, rank, alpha):
    torch.manual_seed(seed)
    state = {}
    for module, down, up in [("linear", (6,), ()), ("conv", (3, 3, 3), (1, 1))]:
        state[f"lora_unet_{module}.lora_down.weight"] = torch.randn(rank, *down)
        state[f"lora_unet_{module}.lora_up.weight"] = torch.randn(5, rank, *up)
        state[f"lora_unet_{module}.alpha"] = torch.tensor(float(alpha))
    save_file(state, f"{seed}.safetensors", {"sshs_model_hash": "0" * 64})
    return f"{seed}.safetensors"


def update_in(path, module):
    state = {
        name.split(".")[1]: t.double() for name, t in load_file(path).items() if module in name
    }
    down, up = state["lora_down"].flatten(1), state["lora_up"].flatten(1)
    return state["alpha"] / len(down) * up @ down


def test_exact_lora_in_files_that_hold_their_alphas():
    paths, weights = [kohya(0, 2, 1), kohya(1, 4, 16), kohya(2, 3, 3)], [0.5, 0.2, 0.3]
    assert "--lora exact" in refused(*paths, "-o", "out.safetensors", kind="mismatch")
    ckavg(*paths, "-o", "out.safetensors", "--lora", "exact", "--weights", "5,2,3")
    for module in ("linear", "conv"):
        expected = sum(w * update_in(path, module) for w, path in zip(weights, paths))
        assert_close(update_in("out.safetensors", module), expected, rtol=0, atol=2e-6)


def test_exact_lora_needs_factors():
    paths = write(body(1), body(0))
    assert "none" in refused(*paths, "-o", "x", "--lora", "exact", kind="unsupported")
