"""Adapters under other options. tests/frameworks has PEFT load such outputs."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from command import ckavg, codes, refused
from layouts import write_npz

WRAPPER = "base_model.model."
EXACT = ["--lora", "exact", "--no-fsync"]


def write_adapter(folder, ranks, whole=None, dtype=torch.float32, **config):
    """Writes a PEFT adapter with these ranks by module, and with further `whole` tensors."""
    torch.manual_seed(sum(folder.encode()))
    tensors = {WRAPPER + name: tensor for name, tensor in (whole or {}).items()}
    for module, rank in ranks.items():
        tensors[f"{WRAPPER}{module}.lora_A.weight"] = (3 * torch.randn(rank, 4)).to(dtype)
        tensors[f"{WRAPPER}{module}.lora_B.weight"] = (3 * torch.randn(5, rank)).to(dtype)
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return folder


def update_of(folder, module):
    """A module's update, with its settings looked up by the rule that PEFT documents."""
    config = json.loads(Path(folder, "adapter_config.json").read_text())

    def setting(patterns, usual):
        for key, value in config.get(patterns, {}).items():
            if re.match(rf"(.*\.)?({key})$", module):
                return value
        return config[usual]

    tensors = load_file(f"{folder}/adapter_model.safetensors")
    a, b = (tensors[f"{WRAPPER}{module}.lora_{factor}.weight"].double() for factor in "AB")
    rank = setting("rank_pattern", "r")
    assert rank == len(a)
    divisor = rank**0.5 if config.get("use_rslora") else rank
    return setting("alpha_pattern", "lora_alpha") / divisor * b @ a


def assert_update(folder, module, expected):
    assert_close(update_of(folder, module), expected, rtol=1e-5, atol=1e-4)


def mean_update(folders, module):
    return sum(update_of(folder, module) for folder in folders) / len(folders)


@pytest.mark.parametrize("weights", ["1,0", "0,1"])
def test_an_input_of_weight_zero_adds_nothing_even_if_it_has_nan(weights):
    folders = [write_adapter(name, {"q": 2}) for name in ("one", "two")]
    used, unused = folders if weights == "1,0" else folders[::-1]
    file = f"{unused}/adapter_model.safetensors"
    save_file({name: t * torch.nan for name, t in load_file(file).items()}, file)
    assert codes(ckavg(*folders, *EXACT, "--weights", weights, "-o", "out")) == []
    assert_update("out", "q", update_of(used, "q"))


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("narrowing", [["--exclude", r"\.v\."], ["--include", r"\.q\."]])
def test_a_module_that_is_left_out_keeps_the_donors_update(narrowing, rslora):
    folders = [write_adapter(name, {"q": 2, "v": 2}, use_rslora=rslora) for name in ("one", "two")]
    assert codes(ckavg(*folders, *EXACT, *narrowing, "-o", "out")) == []
    assert_update("out", "q", mean_update(folders, "q"))
    assert_update("out", "v", update_of("one", "v"))


def test_a_module_outside_the_key_or_in_only_the_donor_keeps_its_update():
    write_adapter("one", {"a.q": 2, "a.k": 2, "b.v": 2})
    write_adapter("two", {"a.q": 2, "a.k": 2})
    for option in ["--key", f"{WRAPPER}a"], ["--align"]:
        ckavg("one", "two", *EXACT, *option, "-o", "out")
        assert_update("out", "a.q", mean_update(["one", "two"], "a.q"))
        assert_update("out", "b.v", update_of("one", "b.v"))


def test_half_of_a_module_cannot_be_left_out():
    folders = [write_adapter(name, {"q": 2, "v": 2}) for name in ("one", "two")]
    said = refused(*folders, *EXACT, "--exclude", "v.lora_B", "-o", "out", kind="usage")
    assert "--exclude" in said and "v.lora_B" in said


def test_a_renamed_modules_scale_is_looked_up_under_its_own_name():
    write_adapter("one", {"q": 2})
    write_adapter("two", {"query": 3}, rank_pattern={"query": 3}, alpha_pattern={"query": 30})
    assert codes(ckavg("one", "two", *EXACT, "--rename", "query=q", "-o", "out")) == []
    assert_update("out", "q", (update_of("one", "q") + update_of("two", "query")) / 2)


def test_the_new_config_tells_apart_names_that_a_dot_would_confuse():
    ranks = {"a.b": 1, "a_b": 3, "c[0]": 2}
    patterns = {re.escape(name): rank for name, rank in ranks.items()}
    folders = [write_adapter(name, ranks, rank_pattern=patterns) for name in ("one", "two")]
    ckavg(*folders, *EXACT, "-o", "out")
    for module in ranks:
        assert_update("out", module, mean_update(folders, module))


@pytest.mark.parametrize("key", [r".*(?<!cross)\.q", r"(?i:SELF)\.q", r"^layer.self.q$"])
def test_a_pattern_may_be_any_that_python_reads(key):
    patterns = {"layer." * 15000: 7, key: 3}
    ranks = {"layer.self.q": 3, "layer.cross.q": 2}
    folders = [write_adapter(name, ranks, rank_pattern=patterns) for name in ("one", "two")]
    ckavg(*folders, *EXACT, "-o", "out")
    for module in ranks:
        assert_update("out", module, mean_update(folders, module))


@pytest.mark.parametrize("key", ["(", "(a+)+b", "(a|b)" * 30000], ids=["open", "slow", "long"])
def test_a_pattern_that_cannot_be_used_is_blamed_on_the_config(key):
    ranks = {"a" * 60 + "b!": 2}
    folders = [write_adapter(name, ranks, rank_pattern={key: 2}) for name in ("one", "two")]
    assert "adapter_config.json" in refused(*folders, *EXACT, "-o", "out", kind="unsupported")


def test_factors_that_are_not_floating_are_refused():
    folders = [write_adapter(name, {"q": 2}, dtype=torch.int8) for name in ("one", "two")]
    assert "int8" in refused(*folders, *EXACT, "-o", "out", kind="unsupported")


@pytest.mark.parametrize("name", ["q.lora_E", "k.hada_w1_a", "k.lokr_w1", "k.lora_B.weight"])
def test_a_factor_of_another_kind_of_product_is_refused(name):
    folders = [write_adapter(f, {"q": 2}, {name: torch.ones(2, 2)}) for f in ("one", "two")]
    assert name in refused(*folders, *EXACT, "-o", "out", kind="unsupported")


def test_an_adapters_file_finds_the_config_beside_it():
    folders = [write_adapter("one", {"q": 2}), write_adapter("two", {"q": 2}, lora_alpha=1)]
    files = [f"{folder}/adapter_model.safetensors" for folder in folders]
    assert "no suffix" in refused(*files, *EXACT, "-o", "out.safetensors", kind="usage")
    assert codes(ckavg(*files, *EXACT, "-o", "out")) == []
    assert_update("out", "q", mean_update(folders, "q"))


@pytest.mark.parametrize("lora", ["factors", "exact"])
def test_rows_of_different_tokens_are_never_mixed(lora):
    for folder, tokens in ("one", [1, 2]), ("two", [2, 1]):
        rows = {"embed.token_adapter.trainable_tokens_delta": torch.ones(2, 4)}
        write_adapter(folder, {"q": 2}, rows, trainable_token_indices=tokens)
    command = ["one", "two", "--lora", lora, "-o", "out"]
    assert "--exclude trainable_tokens" in refused(*command, kind="mismatch")
    ckavg(*command, "--exclude", "trainable_tokens")


def test_one_adapter_is_turned_down():
    write_adapter("one", {"q": 2}, {"head.weight": torch.ones(2, 2)})
    half = ["one", "--weights", 0.5, "--no-normalize", "-o", "out"]
    assert codes(ckavg(*half, "--exclude", "head")) == ["lora-factors"]
    assert codes(ckavg(*half, *EXACT)) == ["lora-scaling"]
    assert codes(ckavg(*half, *EXACT, "--exclude", "head")) == []
    assert_update("out", "q", update_of("one", "q") / 2)


def tucker(seed, rank, alpha):
    """A convolution in the three factors of LoCon's Tucker form."""
    torch.manual_seed(seed)
    shapes = {"down": (rank, 4, 1, 1), "mid": (rank, rank, 3, 3), "up": (5, rank, 1, 1)}
    state = {f"unet.conv.lora_{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    return state | {"unet.conv.alpha": torch.tensor(float(alpha))}


def tucker_update(state):
    down, middle, up = (state[f"unet.conv.lora_{n}.weight"] for n in ("down", "mid", "up"))
    product = torch.einsum("or,rshw,si->oihw", up[..., 0, 0], middle, down[..., 0, 0])
    return state["unet.conv.alpha"] / len(down) * product


def test_a_middle_factor_is_joined_and_the_donors_hash_is_left_out():
    states = [tucker(0, 2, 1), tucker(1, 3, 6), tucker(2, 1, 2)]
    for i, state in enumerate(states):
        save_file(state, f"{i}.safetensors", {"sshs_model_hash": "0" * 64, "ss_epoch": "3"})
    ckavg(*(f"{i}.safetensors" for i in range(3)), *EXACT, "-o", "out.safetensors")
    expected = sum(map(tucker_update, states)) / 3
    assert_close(tucker_update(load_file("out.safetensors")), expected)
    assert set(safe_open("out.safetensors", "pt").metadata()) == {"ss_epoch", "ckavg"}


def test_an_alpha_is_never_summed():
    save_file(tucker(0, 2, 8), "one.safetensors")
    ckavg("one.safetensors", "--weights", 0.5, "--no-normalize", "-o", "out.safetensors")
    assert load_file("out.safetensors")["unet.conv.alpha"] == 8


def test_an_alpha_is_never_rounded():
    save_file(tucker(0, 2, 9), "one.safetensors")
    ckavg("one.safetensors", "--dtype", "float8_e5m2", "-o", "out.safetensors")
    assert load_file("out.safetensors")["unet.conv.alpha"].item() == 9


def test_a_format_of_fixed_shapes_refuses_a_higher_rank():
    paths = [write_npz(tucker(seed, 2, 2), f"{seed}.npz") for seed in (0, 1)]
    assert "--lora exact" in refused(*paths, *EXACT, "-o", "out.npz", kind="unsupported")
