"""--base, --method and --weights-for, against exact arithmetic. The real PEFT and mergekit are the
references in tests/frameworks."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from checkpoints import assert_same, load, save, shares_storage
from command import ckavg, codes, refused, run, snapshot
from manual import follow, write_script
from reference_merges import arc_weights, dare_mask

METHODS = ["mean", "slerp", "model-stock", "ties", "dare-linear", "dare-ties"]
PREFIX = "base_model.model."


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write_model(folder, tensors, shards=1, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(shards):
        name = f"model-{i + 1:05}-of-{shards:05}" if shards > 1 else "model"
        save_file(dict(list(tensors.items())[i::shards]), f"{folder}/{name}.safetensors")
    Path(folder, "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    return folder


def write_adapter(folder, tensors, file="adapter_model.safetensors", **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({PREFIX + name: t for name, t in tensors.items()}, f"{folder}/{file}")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
    return folder


def factors(seed, module="layers.0.q_proj", rows=6, columns=5, rank=2):
    return {
        f"{module}.lora_A.weight": normal(seed, rank, columns),
        f"{module}.lora_B.weight": normal(seed + 99, rows, rank),
    }


def update_of(pair, scale=2):
    a, b = pair.values()
    return scale * b @ a


def tensors_in(folder):
    return {
        name: t
        for file in sorted(Path(folder).glob("*.safetensors"))
        for name, t in load_file(file).items()
    }


WEIGHT = "layers.0.q_proj.weight"
SMALL = {WEIGHT: normal(0, 6, 5), "norm.weight": normal(1, 5)}


def merged(*words, warnings=()):
    result = ckavg(*words, "--base", "base", "-o", "out", "--no-fsync")
    assert codes(result) == list(warnings), result["warnings"]
    return tensors_in("out")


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


def test_new_rows_are_the_mean_of_the_inputs_that_have_them():
    for folder, rows, value in ("base", 2, 0), ("a", 3, 4), ("b", 4, 8), ("c", 2, 0):
        write_model(
            folder, {"embed_tokens.weight": torch.full((rows, 2), 1.0 * value)}, vocab_size=rows
        )
    assert merged("a", "b", "c", "--scale", 0.5)["embed_tokens.weight"][:, 0].tolist() == [
        2,
        2,
        6,
        8,
    ]
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == 4
    ckavg("b", "a", "c", "--align", "--missing", "mean", "-o", "mean", "--strict")
    assert tensors_in("mean")["embed_tokens.weight"][:, 0].tolist() == [4, 4, 6, 8]


def test_a_saved_module_that_the_base_lacks_is_added():
    write_model("base", SMALL)
    added = {"extra.inner.weight": normal(2, 3, 3)}
    write_adapter("lora", {**PAIR, **added}, modules_to_save=["extra"])
    assert_close(merged("lora"), {**SMALL, WEIGHT: SMALL[WEIGHT] + update_of(PAIR), **added})


def test_an_untied_head_needs_a_config():
    write_model("base", {**SMALL, "wte.weight": normal(2, 6, 5)}, tie_word_embeddings=True)
    write_adapter("lora", factors(1, "lm_head"))
    words = ["lora", "--base", "base/model.safetensors", "-o"]
    assert codes(ckavg(*words, "out.safetensors")) == ["configs-differ"]
    assert codes(ckavg(*words, "out/")) == []
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False
    assert_close(tensors_in("out")["lm_head.weight"], normal(2, 6, 5) + update_of(factors(1)))
    merged(write_adapter("other", PAIR), "--exclude", "lm_head", warnings=["unmatched-pattern"])


def test_kohyas_spelling_into_a_pipeline():
    unet = {
        "down.0.attn1.to_q.weight": normal(0, 6, 5),
        "down.0.conv.weight": normal(1, 6, 5, 3, 3),
    }
    text = {"text_model.layers.0.q_proj.weight": normal(2, 6, 5)}
    for part, tensors in ("unet", unet), ("text_encoder", text), ("text_encoder_2", text):
        write_model(f"base/{part}", tensors)
    Path("base/model_index.json").write_text("{}")
    down, up, kernel = normal(3, 2, 5), normal(4, 6, 2), normal(5, 2, 5, 3, 3)
    pairs = {
        "unet_down_0_attn1_to_q": (down, up),
        "unet_down_0_conv": (kernel, up[:, :, None, None]),
        "te2_text_model_layers_0_q_proj": (down, up),
    }
    adapter = {
        f"lora_{module}.lora_{side}.weight": t.clone()
        for module, pair in pairs.items()
        for side, t in zip(("down", "up"), pair)
    }
    save_file({**adapter, "lora_unet_down_0_conv.alpha": torch.tensor(1.0)}, "lora.safetensors")
    merged("lora.safetensors")
    updates = [up @ down, 0.5 * (up @ kernel.flatten(1)).view(6, 5, 3, 3)]
    assert_close(
        tensors_in("out/unet"),
        {name: t + update for (name, t), update in zip(unet.items(), updates)},
    )
    assert_close(
        tensors_in("out/text_encoder_2"), {name: t + up @ down for name, t in text.items()}
    )
    assert_same(tensors_in("out/text_encoder"), text)


def test_mlx_lms_spelling():
    base = {"model.q_proj.weight": normal(0, 5, 5), "model.embed_tokens.weight": normal(1, 5, 5)}
    write_model("base", base, tie_word_embeddings=False)
    a, b, sizes = normal(2, 5, 2), normal(3, 2, 5), normal(4, 5)
    Path("lora").mkdir()
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 20}}
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    pairs = {
        name.replace("weight", side): t.clone()
        for name in base
        for side, t in (("lora_a", a), ("lora_b", b))
    }
    save_file(pairs, "lora/adapters.safetensors")
    expected = dict(
        zip(base, (t + 20 * update for t, update in zip(base.values(), ((a @ b).T, a @ b))))
    )
    assert_close(merged("lora"), expected)
    save_file(
        {**pairs, **{name.replace("weight", "m"): sizes.clone() for name in base}},
        "lora/0000100_adapters.safetensors",
    )
    found = merged("lora/0000100_adapters.safetensors")
    assert_close(
        found, {name: t * (sizes / t.norm(dim=1))[:, None] for name, t in expected.items()}
    )


PAIR = factors(1)
A_NAME, B_NAME = PAIR
UNMERGEABLE = {
    "no place": (factors(1, "layers.7.q_proj"), {}, "layers.7.q_proj.lora_A"),
    "one of two has no place": (
        {**PAIR, **factors(1, "vision_tower.layers.0.q_proj")},
        {},
        "vision_tower",
    ),
    "one place for two": ({**PAIR, **factors(1, "model.layers.0.q_proj")}, {}, "both change"),
    "another shape": (factors(1, rows=7), {}, A_NAME),
    "a lone A": ({A_NAME: PAIR[A_NAME]}, {}, A_NAME),
    "a lone B": ({B_NAME: PAIR[B_NAME]}, {}, B_NAME),
    "another rank": (PAIR, {"r": 4}, "rank"),
    "integers": ({name: t.int() for name, t in PAIR.items()}, {}, A_NAME),
    "a stray": ({**PAIR, "layers.0.gate.weight": normal(2, 3)}, {}, "layers.0.gate.weight"),
    "a stray at the top": ({**PAIR, "gate.weight": normal(2, 3)}, {}, "gate.weight"),
    "a third factor": (
        {**PAIR, "layers.0.q_proj.lora_mid.weight": normal(2, 2, 2)},
        {},
        "lora_mid",
    ),
    "no bias to add to": ({**PAIR, "layers.0.q_proj.lora_B.bias": normal(2, 6)}, {}, "lora_B.bias"),
    "no magnitudes": (PAIR, {"use_dora": True}, "magnitudes"),
    "too few magnitudes": (
        {**PAIR, "layers.0.q_proj.lora_magnitude_vector": normal(2, 4)},
        {},
        "lora_magnitude_vector",
    ),
    "a token past the table": (
        {"layers.0.q_proj.token_adapter.trainable_tokens_delta": normal(2, 1, 5)},
        {"trainable_token_indices": [6]},
        "trainable_tokens_delta",
    ),
    "no scale": (PAIR, {"lora_alpha": None}, "lora_alpha"),
    "a rank of 0": ({A_NAME: normal(0, 0, 5), B_NAME: normal(0, 6, 0)}, {"r": 0}, A_NAME),
    **{
        start: (PAIR, {"init_lora_weights": start}, start)
        for start in ("corda", "loftq", "lora_ga", "new")
    },
    **{
        key: (PAIR, {key: {"x": 1}}, key)
        for key in ("arrow_config", "use_qalora", "use_bdlora", "kasa_config")
    },
}


@pytest.mark.parametrize(
    ("tensors", "config", "named"), UNMERGEABLE.values(), ids=list(UNMERGEABLE)
)
def test_every_tensor_is_used_once_or_the_merge_is_refused(tensors, config, named):
    write_model("base", SMALL)
    done = run(write_adapter("lora", tensors, **config), "--base", "base", "-o", "out")
    assert done.returncode == 1 and named in done.stderr and not os.path.exists("out"), done.stderr


def test_a_name_that_fits_two_places_needs_a_rename():
    write_model(
        "base", {f"{part}.{WEIGHT}": normal(0, 6, 5) for part in ("model", "language_model")}
    )
    write_adapter("lora", PAIR)
    assert "--rename" in refused("lora", "--base", "base", "-o", "out", kind="mismatch")
    found = merged("lora", "--rename", "layers=language_model.layers")
    assert_close(found[f"language_model.{WEIGHT}"], found[f"model.{WEIGHT}"] + update_of(PAIR))


@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
def test_a_quantised_base_is_refused(key):
    write_model("base", SMALL, **{key: {"bits": 4}})
    assert "16-bit" in refused(
        write_adapter("lora", PAIR), "--base", "base", "-o", "out", kind="unsupported"
    )


def test_a_base_listed_beside_its_adapter_is_pointed_to_base():
    write_model("base", SMALL)
    write_adapter("lora", PAIR)
    for inputs in ("base", "lora"), ("lora", "base"):
        assert "--base base" in refused(*inputs, "-o", "out", kind="mismatch")
    assert "adapter" in refused("base", "--base", "lora", "-o", "out", kind="mismatch")
    assert "--base" in refused(
        "lora", write_adapter("b", factors(2)), "--method", "slerp", "-o", "out", kind="unsupported"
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
