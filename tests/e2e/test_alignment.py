"""A base with its fine-tune, and adapters in single files."""

import json
from pathlib import Path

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


def write_folder(folder, tensors, tokens=None, **files):
    Path(folder).mkdir()
    save_file({name: t.clone() for name, t in tensors.items()}, f"{folder}/model.safetensors")
    if tokens is not None:
        files["vocab"] = {f"t{i}": i for i in range(tokens)}
    for name, content in {"config": {}, **files}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return folder


def quantised_as(scheme):
    plain = body(0)
    weight = plain.pop("dense.weight")
    return (
        plain
        | {
            "fp8": {
                "dense.weight": weight.to(torch.float8_e4m3fn),
                "dense.weight_scale": weight[0, 0],
            },
            "gptq": {"dense.qweight": weight.int(), "dense.scales": weight[0]},
        }[scheme]
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("scheme", ["fp8", "gptq"])
def test_quantised_weights_in_any_input_are_refused(scheme, order):
    folders = [write_folder("tuned", body(1)), write_folder("base", quantised_as(scheme))]
    assert "quantised" in refused(*folders[::order], "--align", "-o", "out", kind="unsupported")


def test_codes_are_refused_even_if_their_scales_are_excluded():
    folders = [write_folder("tuned", body(1)), write_folder("base", quantised_as("fp8"))]
    assert "quantised" in refused(*folders, "--exclude", "scale", "-o", "out", kind="unsupported")


@pytest.mark.parametrize("tokenizer", ["vocab", "sentencepiece"])
def test_new_tokens_in_spare_rows_keep_the_donors_values(tokenizer):
    tuned, base = body(1), body(0)
    for folder, tensors, added in (
        ("tuned", tuned, {"added_tokens": {"<a>": 4}}),
        ("base", base, {}),
    ):
        write_folder(folder, tensors, 4 if tokenizer == "vocab" else None, **added)
        Path(folder, "tokenizer.model").write_text("the same in both")
    assert codes(ckavg("tuned", "base", "-o", "out")) == ["vocabulary"]
    assert codes(ckavg("base", "tuned", "--align", "-o", "out")) == ["partly-aligned"]
    assert codes(ckavg("tuned", "base", "--align", "-o", "out")) == []
    own, other = tuned["word_embeddings.weight"], base["word_embeddings.weight"]
    expected = torch.cat([sequential_mean([own, other])[:4], own[4:]])
    assert_same(load_file("out/model.safetensors")["word_embeddings.weight"], expected)


def test_a_tied_head_that_one_input_stores_twice_stays_tied():
    tuned, base = body(1), body(0)
    write_folder("twice", tuned | {"lm_head.weight": tuned["word_embeddings.weight"]})
    write_folder("once", base)
    assert codes(ckavg("once", "twice", "--align", "-o", "out")) == []
    assert codes(ckavg("twice", "once", "--align", "-o", "out")) == []
    expected = sequential_mean([state["word_embeddings.weight"] for state in (tuned, base)])
    assert_same(load_file("out/model.safetensors")["lm_head.weight"], expected)


def test_the_remedy_for_two_fine_tunes_with_new_tokens_mixes_their_rows():
    a, b, base = body(1, vocabulary=8), body(2, vocabulary=8), body(0)
    paths = [save(f"{i}.pt", state) for i, state in enumerate([a, b, base])]
    (warning,) = ckavg(*paths, "--align", "--weights", "2,2,1", "-o", "out.pt")["warnings"]
    assert "add --missing mean" in warning
    ckavg(*paths, "--align", "--weights", "2,2,1", "--missing", "mean", "-o", "out.pt", "--strict")
    a, b, base = (state["word_embeddings.weight"] for state in (a, b, base))
    expected = torch.cat([0.4 * a[:6] + 0.4 * b[:6] + 0.2 * base, (a[6:] + b[6:]) / 2])
    assert_close(load("out.pt")["word_embeddings.weight"], expected)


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
