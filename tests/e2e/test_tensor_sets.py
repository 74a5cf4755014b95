"""What becomes of each set of tensors, and of tensors that a mean would break."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrizations, prune, spectral_norm

from checkpoints import assert_same, average, load, save, save_all, sequential_mean
from command import ckavg, codes, refused, run

# Multiples of 1/256, so that the means below are exact.
START = (256 * torch.randn(16, 12, generator=torch.Generator().manual_seed(0))).round() / 256


def net(n, prefix=""):
    return {prefix + "fc.weight": START + n / 64, prefix + "fc.bias": torch.full((16,), float(n))}


def moments(square=False):
    drawn = {name: 1e-3 * torch.randn_like(tensor) for name, tensor in net(0).items()}
    return {name: tensor**2 if square else tensor for name, tensor in drawn.items()}


def write_run(state_of, count=3):
    return [save(f"run/step_{n}.pt", state_of(n)) for n in range(1, count + 1)]


def last(*options, warnings=()):
    result = ckavg("run", "--last", 3, "-o", "out.pt", *options)
    assert codes(result) == list(warnings), result["warnings"]
    return load("out.pt")


def test_every_set_has_a_role_and_a_reason():
    def state(n):
        sets = {"a": net(n), "b": net(n / 2), "c": {"m": moments(), "v": moments(True)}}
        return {**sets, "d": net(0), "e": torch.ones(n + 1), "f": {"x": torch.tensor(n)}}

    paths = write_run(state)
    sets = ckavg("run", "--last", 3, "-o", "out.pt", "--dry-run")["sets"]
    assert {s["key"]: (s["role"], s["tensors"], s["averaged"]) for s in sets} == {
        "a": ("weights", 2, 2),
        "b": ("weights", 2, 2),
        "c": ("optimizer", 4, 0),
        "d": ("weights", 2, 0),
        "e": ("bookkeeping", 1, 0),
        "f": ("bookkeeping", 1, 0),
    }
    shown = run("run", "--last", 3, "-o", "out.pt", "--dry-run").stderr
    assert all(s["reason"] and s["reason"] in shown for s in sets)
    inspected = ckavg("inspect", paths[0])
    assert inspected["bytes"]["optimizer"] == 2 * 4 * (16 * 12 + 16)
    assert all(s["reason"] in run("inspect", paths[0]).stdout for s in inspected["sets"])
    assert list(last("--drop-optimizer")) == ["a", "b", "d", "e", "f"]


def test_dropping_an_optimizer_spares_what_lies_beside_it():
    def state(n):
        records = [{"m": m, "v": m**2} for m in moments().values()]
        beside = {"ema": net(n), "m": moments(), "v": moments(True)}
        return {"model": net(n), "extra": {"o": records, "epoch": n}, "more": beside}

    write_run(state)
    found = last("--drop-optimizer")
    assert_same(found, {"model": net(2), "extra": {"epoch": 3}, "more": {"ema": net(2)}})


def test_master_weights_among_an_unknown_optimizers_moments_are_averaged():
    def state(n):
        records = zip(net(n).values(), moments().values())
        return {"model": net(n), "o": [{"w": w, "m": m, "v": m**2} for w, m in records]}

    paths = write_run(state)
    found = last()["o"][0]
    assert_same(found, {**load(paths[-1])["o"][0], "w": net(2)["fc.weight"]})
    assert list(last("--drop-optimizer")) == ["model"]


def test_an_optimizer_in_a_flat_file():
    for n in (1, 3):
        slots = {
            f"o.{name}.{slot}": t.clone()
            for slot in "mv"
            for name, t in moments(slot == "v").items()
        }
        save_file({**net(n, "net."), **slots}, f"{n}.safetensors")
    ckavg("1.safetensors", "3.safetensors", "-o", "out.safetensors", "--strict", "--drop-optimizer")
    assert_same(
        dict(sorted(load_file("out.safetensors").items())), dict(sorted(net(2, "net.").items()))
    )


@pytest.mark.parametrize(
    "other",
    [
        lambda n: {"fast": net(n), "slow": net(n + 1)},
        lambda n: [{k: v / 50 for k, v in net(n).items()}, {k: -v / 50 for k, v in net(n).items()}],
        lambda n: {name: {"fast": t, "slow": t.clone()} for name, t in net(n).items()},
        lambda n: {
            layer: {"mean": torch.full((16,), -1.0 * n), "var": START[:, 0].abs() + n}
            for layer in "ab"
        },
    ],
    ids=["two_emas", "two_small_critics", "two_emas_by_parameter", "statistics"],
)
def test_weights_that_are_nested_as_moments_are(other):
    write_run(lambda n: {"model": net(n), "other": other(n)})
    torch.testing.assert_close(last("--drop-optimizer")["other"], other(2))


def test_sets_that_cannot_be_averaged_are_named_with_the_cause():
    def state(n):
        late = {"late": net(n)} if n > 1 else {}
        return {"model": net(n), **late, "grown": {"w": torch.ones(n, 2) * n}}

    write_run(state)
    lacking, grown = ckavg("run", "--last", 3, "-o", "out.pt")["warnings"]
    assert "'late'" in lacking and "'run/step_1.pt' lacks them" in lacking
    assert "'grown'" in grown and "different shapes" in grown
    assert_same(load("out.pt"), {**state(3), "model": net(2)})


def test_what_changes_altogether_within_a_run_stays_the_donors():
    paths = write_run(lambda n: {"model": net(n), "samples": torch.randn(30, 30)})
    assert_same(last()["samples"], load(paths[-1])["samples"])
    apart = [save(f"{n}/model.pt", load(path)) for n, path in enumerate(paths)]
    assert codes(ckavg(*apart, "-o", "out.pt")) == ["weights-not-averaged"]


def test_patterns_follow_the_model_into_its_copies():
    write_run(lambda n: {"model": net(n), "ema": net(n, "inner."), "critic": net(n, "q.")})
    found = last("--exclude", r"^fc\.bias")
    assert_same(found["ema"], {**net(2, "inner."), "inner.fc.bias": net(3)["fc.bias"]})
    assert_same(last("--exclude", r"^critic\.")["critic"], net(3, "q."))
    write_run(lambda n: {"model": net(n), "ema": list(net(n).values())})
    found = last("--include", "weight", warnings=["weights-not-averaged"])
    assert_same(found["ema"], list(net(3).values()))


def test_a_final_file_is_no_copy_just_because_the_model_is_frozen():
    write_run(lambda n: {"model": net(0), "head": net(n), "x": 10 * n})
    save("run/final.pt", {"model": net(0), "head": net(4), "x": 40})
    assert_same(last()["head"], net(3))


@pytest.mark.parametrize("wrap", [spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spectral_norms_vectors_keep_their_length(wrap, dtype):
    states = []
    for seed in range(3):
        torch.manual_seed(seed)
        # Enough layers that only some of each kind are sampled at first.
        layers = torch.nn.Sequential(*(wrap(torch.nn.Conv1d(4, 6, 3)) for _ in range(20)))
        states.append(layers.to(dtype).state_dict())
    for name, found in average(save_all(states)).items():
        is_vector = name.endswith(("_u", "_v"))
        assert_same(
            found, states[0][name] if is_vector else sequential_mean([s[name] for s in states])
        )


def pruned(n):
    layer = torch.nn.Linear(12, 16)
    layer.weight.data = START + n / 64
    return prune.l1_unstructured(layer, "weight", 0.2 * n)


def test_a_mask_stays_a_mask():
    paths = write_run(lambda n: pruned(n).state_dict())
    masks = [load(path)["weight_mask"] for path in paths]
    assert_same(last()["weight_mask"], masks[2])
    assert_same(last("--dtype", "float16")["weight_mask"], masks[2].half())
    assert_same(average(paths, "--weights", "0,1,3")["weight_mask"], masks[2])
    assert "'weight_mask'" in ckavg(*paths, "-o", "out.pt")["notes"][0]
    ckavg("--inputs", *paths, "--output", "out.pt")
    assert_same(load("out.pt")["weight_mask"], sequential_mean(masks))


def test_a_tensor_is_no_mask_unless_all_of_it_is():
    def state(n):
        almost = (torch.arange(300.0 * 300) % (n + 1) > 0).float().view(300, 300)
        almost[-1, -1] = 0.5
        return {**net(n), "almost": almost}

    write_run(state)
    assert_same(last()["almost"], sequential_mean([state(n)["almost"] for n in (3, 2, 1)]))


def test_filling_in_pruned_weights_gives_a_warning():
    write_run(lambda n: {"weight": pruned(n).weight.detach()})
    last(warnings=["pruning-undone"])
    write_run(lambda n: {"weight": (START + n) * pruned(1).weight_mask})
    last()


def test_a_generators_state_is_kept_and_a_pointer_is_warned_of():
    def state(n):
        return {**net(n), "x.y": torch.manual_seed(n).get_state(), "ptr": torch.tensor([5 * n % 8])}

    write_run(state)
    assert_same(last(warnings=["integers-differ"])["x.y"], state(3)["x.y"])


def write_folder(name, file, **config):
    Path(name).mkdir()
    save_file(net(len(name)), f"{name}/model.safetensors")
    Path(name, file).write_text(json.dumps(config))
    return name


def test_whole_configs_are_compared():
    same = {"hidden_act": "gelu", "rope": {"theta": 1e4}, "rope_scaling": None}
    first = write_folder("a", "config.json", **same, dropout=0.1, transformers_version="4")
    harmless = write_folder("bb", "config.json", **same, dropout=0, transformers_version="5", new=1)
    assert codes(ckavg(first, harmless, "-o", "out")) == []
    other = write_folder(
        "ccc", "config.json", hidden_act="gelu", rope={"theta": 1e6}, rope_scaling={"x": 2}
    )
    result = ckavg(first, other, "-o", "out")
    assert codes(result) == ["configs-differ"] and "hidden_act" not in result["warnings"][0]
    assert "'rope.theta' (10000.0 and 1000000.0), 'rope_scaling'" in result["warnings"][0]


@pytest.mark.parametrize(
    ("base", "warnings"),
    [
        ("/data/Llama-8B/", []),
        ("hub/models--org--llama-8b/snapshots/0a", []),
        ("org/llama-8b-chat", ["configs-differ"]),
    ],
)
def test_adapters_must_have_one_base(base, warnings):
    first = write_folder("a", "adapter_config.json", base_model_name_or_path="org/llama-8b")
    second = write_folder("bb", "adapter_config.json", base_model_name_or_path=base)
    assert codes(ckavg(first, second, "-o", "out")) == warnings


def test_stored_configs_are_compared():
    write_run(
        lambda n: {
            "model": net(n),
            "model_args": {"heads": 2 + n // 3},
            "args": {"tag": n, "lr": n},
        }
    )
    result = ckavg("run", "--last", 2, "-o", "out.pt")
    assert codes(result) == ["configs-differ"] and "'heads' (3 and 2)" in result["warnings"][0]
    assert "'tag' (3 and 2)" in result["notes"][0] and "'lr'" not in result["notes"][0]


def test_the_weights_alone_are_never_an_optimizers():
    write_run(lambda n: {"o": {"m": moments(), "v": moments(True)}, "x": net(n)})
    assert_same(last("--format", "torch")["model"], net(2))
    write_run(lambda n: {"o": {"m": moments(), "v": moments(True)}, "x": net(n), "y": net(n)})
    message = refused("run", "--last", 3, "--format", "torch", "-o", "x", kind="selection")
    assert message.endswith("--key x, --key y")
