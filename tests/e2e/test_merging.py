"""--base, --method and --weights-for, against exact arithmetic. The real PEFT and mergekit are the
references in tests/frameworks."""

import pytest
import torch
from torch.testing import assert_close

from checkpoints import assert_same, load, save, shares_storage
from command import ckavg, codes, refused, snapshot
from merge_inputs import (
    SMALL,
    WEIGHT,
    factors,
    merged,
    normal,
    tensors_in,
    write_adapter,
    write_model,
)
from reference_merges import arc_weights, dare_mask

METHODS = ["mean", "slerp", "model-stock", "ties", "dare-linear", "dare-ties"]


def write_large(dtype=torch.bfloat16):
    """Tensors of several chunks, with sizes that no vector divides."""
    shapes = {WEIGHT: (301, 703), "layers.1.long.weight": (2, 140_003), "norm.weight": (37,)}
    base = {name: normal(0, *shape) for name, shape in shapes.items()}
    models = [
        {
            name: (t + 0.05 * (normal(n, *t.shape) + normal(9, *t.shape))).to(dtype)
            for name, t in base.items()
        }
        for n in (1, 2)
    ]
    base = {name: t.to(dtype) for name, t in base.items()}
    for folder, model in zip(("base", "a", "b"), (base, *models)):
        write_model(folder, model, 3)
    return base, models


def changes_of(base, models, name):
    return [(model[name].float() - base[name].float()).flatten() for model in models]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("density", [0.3, 1e-9, 0.999])
def test_ties_keeps_exactly_its_share_and_the_lowest_indexes(dtype, density):
    base, models = write_large(dtype)
    found = merged("a", "b", "--method", "ties", "--density", density, "--weights", "1,2")
    for name, own in base.items():
        votes = []
        for weight, change in zip((1, 2), changes_of(base, models, name)):
            kept = change.abs().argsort(descending=True, stable=True)[
                : max(1, int(density * len(change)))
            ]
            votes.append(weight * torch.zeros_like(change).index_copy(0, kept, change[kept]))
        votes = torch.stack(votes)
        agrees = torch.where(votes.sum(0) >= 0, votes > 0, votes < 0)
        change = (votes * agrees).sum(0) / (agrees * torch.tensor([[1], [2]])).sum(0).clamp(min=1)
        assert found[name].equal((own.float() + change.view(own.shape)).to(dtype))


def test_slerp_and_model_stock_measure_whole_tensors():
    base, models = write_large(torch.float32)
    arcs = merged("a", "b", "--method", "slerp", "--weights", "1,3")
    ckavg("a", "b", "--method", "slerp", "--weights", "1,3", "-o", "no-base", "--strict")
    assert_same(tensors_in("no-base"), arcs)
    stock = merged("a", "b", "--method", "model-stock")
    for name, own in base.items():
        x, y = (model[name] for model in models)
        first, second = arc_weights(x, y, 0.75)
        assert first + second > 1
        assert_close(arcs[name], first * x + second * y)
        cosine = torch.cosine_similarity(*changes_of(base, models, name), 0)
        assert_close(stock[name], own + 2 * cosine / (1 + cosine) * ((x + y) / 2 - own))


def test_dare_drops_at_random_and_keeps_the_size_of_a_change():
    base, models = write_large(torch.float32)
    name = "layers.1.long.weight"
    (change,) = changes_of(base, models[:1], name)
    masks = []
    for seed in (0, 1):
        found = merged("a", "--method", "dare-linear", "--density", 0.25, "--seed", seed)
        (thinned,) = changes_of(base, [found], name)
        masks.append(dare_mask(seed, name, 0, len(change), 0.25))
        assert_close(
            thinned, change * masks[-1] * change.abs().sum() / change[masks[-1]].abs().sum()
        )
    others = [
        masks[1],
        masks[0].roll(1),
        masks[0].roll(256),
        dare_mask(0, name, 1, len(change), 0.25),
    ]
    assert masks[0].float().mean() == pytest.approx(0.25, abs=0.004)
    for other in others:
        assert (masks[0] & other).float().mean() == pytest.approx(0.25**2, abs=0.002)
    assert_same(merged("a", "b", "--method", "dare-ties", "--density", 0), base)


@pytest.mark.parametrize("method", METHODS)
def test_the_bytes_depend_on_no_thread_kernel_or_part(method):
    write_large()
    dora = {
        **factors(3, rows=301, columns=703),
        "layers.0.q_proj.lora_magnitude_vector": 30 + normal(4, 301),
    }
    write_adapter("lora", dora, use_dora=True)
    density = ["--density", 0.4] if method in METHODS[3:] else []
    words = ["a", "lora", "--base", "base", "--method", method, *density, "--no-fsync"]
    ckavg(*words, "-o", "first", "--threads", 1, env={"CKAVG_KERNEL": "default"})
    ckavg(*words, "-o", "second", "--threads", 5)
    for part in range(3):
        ckavg(*words, "-o", "third", "--part", f"{part}/3")
    assert ckavg("commit", "-o", "third")["method"] == method
    assert snapshot("first") == snapshot("second") == snapshot("third")


def test_a_part_of_another_base_is_not_reused():
    write_model("base", SMALL)
    write_adapter("lora", factors(1))
    ckavg("lora", "--base", "base", "-o", "out", "--part", "0/2")
    write_model("base", {name: t + 1 for name, t in SMALL.items()})
    ckavg("lora", "--base", "base", "-o", "out", "--part", "1/2")
    assert "another plan" in refused("commit", "-o", "out", kind="selection")


@pytest.mark.parametrize("method", METHODS)
def test_tied_weights_stay_tied(method):
    for n, name in enumerate(("base", "a", "b")):
        table = normal(0, 9, 8) + 0.1 * normal(n, 9, 8)
        save(f"{name}.pt", {"wte.weight": table, "lm_head.weight": table, "steps": torch.tensor(n)})
    more = ["--density", 0.5] if method in METHODS[3:] else []
    more += [] if method == "model-stock" else ["--weights-for", "lm_head=1,3"]
    ckavg(
        "a.pt", "b.pt", "--base", "base.pt", "--method", method, *more, "-o", "out.pt", "--strict"
    )
    found = load("out.pt")
    assert shares_storage(found["wte.weight"], found["lm_head.weight"]) and found["steps"] == 0
    assert not found["wte.weight"].equal(load("base.pt")["wte.weight"])


def test_the_first_rule_that_matches_gives_the_weights():
    paths = [
        save(f"{n}.pt", {name: torch.full((2,), 4.0 * n) for name in ("q", "qk", "v")})
        for n in (0, 1)
    ]
    result = ckavg(
        *paths,
        "--weights-for",
        "k=1,3",
        "--weights-for",
        "q=3,1",
        "--weights-for",
        "z=1,1",
        "-o",
        "out.pt",
    )
    assert {name: t[0].item() for name, t in load("out.pt").items()} == {"q": 1, "qk": 3, "v": 2}
    assert codes(result) == ["unmatched-pattern"]
    assert {mix["names"][0]: mix["weights"] for mix in result["mixes"]} == {
        "q": [3, 1],
        "qk": [1, 3],
        "v": [1, 1],
    }
    for rule in ("q=1", "q", "=1,1", "q=1,x", "q=1,-1", "(=1,1"):
        refused(*paths, "--weights-for", rule, "-o", "out.pt", kind="usage")


@pytest.mark.parametrize("method", METHODS)
def test_nan_is_reported_and_a_shared_infinity_is_kept(method):
    mask = torch.tensor([-torch.inf, 1.0, 0.0])
    write_model("base", {**SMALL, "mask.bias": mask})
    write_model("a", {**SMALL, "mask.bias": mask.clone(), WEIGHT: SMALL[WEIGHT] + 0.1})
    spoilt = SMALL[WEIGHT].index_fill(0, torch.tensor(2), torch.nan)
    write_model("b", {**SMALL, "mask.bias": mask.clone(), WEIGHT: spoilt})
    result = ckavg("a", "b", "--base", "base", "--method", method, "-o", "out")
    assert codes(result) == ["nan"] and "b/model.safetensors" in result["warnings"][0]
    assert tensors_in("out")["mask.bias"].equal(mask)


def test_a_merge_beyond_the_dtype_is_clamped():
    write_model("base", {name: t.half() for name, t in SMALL.items()})
    write_adapter("lora", factors(1), lora_alpha=1e6)
    assert merged("lora", warnings=["clamped"])[WEIGHT].abs().max() == 65504


def test_inputs_are_checked_against_the_base():
    write_large()
    write_model(
        "other", {name: normal(7, *t.shape).bfloat16() for name, t in tensors_in("base").items()}
    )
    merged("a", "other", "--method", "ties", warnings=["unrelated"])
    write_model("c", tensors_in("a"), model_type="other")
    merged("c", warnings=["configs-differ"])
    write_model("small", SMALL)
    assert WEIGHT in refused("small", "--base", "base", "-o", "x", kind="mismatch")
    refused("a", "--base", "base", "-o", "base", "--overwrite", kind="usage")
    refused("a", "--base", "nowhere", "-o", "x", kind="io")
