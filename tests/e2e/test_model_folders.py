"""Hugging Face folders and safetensors files."""

import json
import os
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from checkpoints import assert_same, save, save_models, training_state
from command import WRITES, ckavg, refused, run, snapshot, with_each_fault
from formats import write_shards

INDEX = "model.safetensors.index.json"


def model(value):
    return {name: torch.full((4,), float(value)) for name in "abc"}


@pytest.fixture
def folders():
    for name, value, count in [("one", 1, 2), ("three", 3, 3)]:
        write_shards(model(value), name, count)
        config = '{\r\n "torch_dtype": "float32", "text": {"dtype": "float32"},'
        config += ' "x": NaN, "n": "\\"dtype\\": 1"}'
        Path(name, "config.json").write_bytes(config.encode())
    return ["one", "three"]


def test_the_folder_is_complete_and_has_no_stale_weights(folders):
    Path("blob").write_text("tokens")
    os.symlink("../blob", "one/tokenizer.json")
    for name in (
        "optimizer.pt",
        "scheduler.pt",
        "training_args.bin",
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "global_step5/mp_rank_00_model_states.pt",
        "pooling/config.json",
    ):
        save(f"one/{name}", {})
    (warning,) = ckavg(*folders, "-o", "out")["warnings"]
    assert "pytorch_model.bin" in warning
    shards = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    side = {
        "config.json",
        INDEX,
        "tokenizer.json",
        "scheduler.pt",
        "training_args.bin",
        "pooling",
        "ckavg.json",
    }
    assert set(os.listdir("out")) == shards | side | {"optimizer.pt"}
    assert (
        not Path("out/tokenizer.json").is_symlink() and snapshot("out/tokenizer.json") == b"tokens"
    )
    assert snapshot("out/config.json") == snapshot("one/config.json")
    assert safe_open(f"out/{min(shards)}", "pt").metadata()["format"] == "pt"

    ckavg(*folders, "-o", "out", "--drop-optimizer")
    assert set(os.listdir("out")) == shards | side


def test_a_cast_updates_the_config_and_the_index(folders):
    ckavg(*folders, "-o", "out", "--dtype", "bf16")
    assert snapshot("out/config.json") == snapshot("one/config.json").replace(
        b"float32", b"bfloat16"
    )
    assert json.loads(snapshot(f"out/{INDEX}"))["metadata"] == {
        "total_parameters": 1,
        "total_size": 24,
    }


def test_only_ckavgs_own_folder_is_replaced_unasked(folders):
    os.mkdir("out")
    save_file(model(9), "out/model.safetensors")
    assert "--overwrite" in refused(*folders, "-o", "out", kind="usage")
    ckavg(*folders, "-o", "out/", "--overwrite")
    assert not Path("out/model.safetensors").exists()

    save_file(model(9), "out/model.safetensors")
    save("out/eval/results.txt", {})
    assert "model.safetensors" in ckavg(*folders[::-1], "-o", "out")["warnings"][0]
    assert (
        len(list(Path("out").glob("*.safetensors"))) == 3 and Path("out/eval/results.txt").exists()
    )
    assert load_file("out/model.safetensors.kept-1").keys() == model(9).keys()


def test_a_folder_that_holds_an_input_is_never_replaced(folders):
    os.renames("one", "run/one")
    os.symlink("run", "link")
    for output in ("run", "link", "run/one/../", ".", "three/config.json"):
        refused("run/one", "three", "-o", output, "--overwrite", kind="usage")


def test_replacing_a_folder_where_names_cannot_be_swapped(folders):
    no_swap = {"FAULT_NO_SWAP": "1"}
    ckavg(*folders, "-o", "new")
    ckavg("one", "-o", "old")

    def restore():
        ckavg("one", "-o", "out", "--no-fsync")

    for _ in with_each_fault([*folders, "-o", "out"], "signal:9", WRITES, restore, no_swap):
        ckavg("one", "-o", "elsewhere", "--no-fsync")  # Any run there finishes the recovery.
        assert snapshot("out") in (snapshot("old"), snapshot("new"))


@pytest.mark.parametrize(
    "shard", ["../three/x.safetensors", "/x.safetensors", "a/../../x", "", ".."]
)
def test_a_shard_name_cannot_leave_its_folder(folders, shard):
    Path("one", INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
    assert "not a file in its folder" in refused("one", "-o", "out", kind="corrupt")


def test_missing_shards(folders):
    os.remove("three/model-00002-of-00003.safetensors")
    assert "00002-of-00003" in refused("three", "-o", "out", kind="io")
    os.remove(f"three/{INDEX}")
    assert "2 shards" in refused("three", "-o", "out", kind="corrupt")


def test_a_tie_is_written_under_both_names_and_may_be_left_out():
    weight = torch.ones(2)
    (path,) = save_models({"embed": weight, "head": weight})
    save_file({"embed": torch.full((2,), 3.0)}, "untied.safetensors")
    ckavg(path, "untied.safetensors", "-o", "out.safetensors")
    assert {n: t[0] for n, t in load_file("out.safetensors").items()} == {"embed": 2, "head": 2}
    ckavg("untied.safetensors", path, "-o", "out.safetensors")
    assert list(load_file("out.safetensors")) == ["embed"]
    refused(path, "-o", "x.safetensors", "--format", "torch", kind="usage")


def test_a_large_conversion_is_sharded(folders):
    ckavg(*folders, "-o", "out", "--format", "safetensors", "--max-shard-size", 32)
    weight_map = json.loads(snapshot(f"out/{INDEX}"))["weight_map"]
    assert len(set(weight_map.values())) == 2
    assert_same(
        {name: load_file(f"out/{file}")[name] for name, file in weight_map.items()}, model(2)
    )


@pytest.mark.parametrize(
    ("scheme", "dtypes"),
    [
        ("GPTQ or AWQ", {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.half}),
        ("bitsandbytes", {"weight": torch.uint8, "weight.absmax": torch.float}),
        ("bitsandbytes", {"weight": torch.int8, "SCB": torch.float}),
        ("codes with scales", {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float}),
        ("codes with scales", {"weight": torch.float8_e4m3fn, "weight_scale": torch.float}),
    ],
)
def test_quantised_weights_are_refused(scheme, dtypes):
    def write(path, value, changed):
        layer = {
            f"fc.{n}": torch.full((2,), value if n == changed else 1).to(d)
            for n, d in dtypes.items()
        }
        save_file({**layer, "norm.weight": torch.full((2,), float(value))}, path)
        return path

    for changed in dtypes:
        assert scheme in refused(
            write("a", 1, changed), write("b", 3, changed), "-o", "x", kind="unsupported"
        )
    # A frozen quantised base is no obstacle.
    ckavg(write("a", 1, None), write("b", 3, None), "-o", "x")
    assert load_file("x")["norm.weight"][0] == 2


def raw_file(header, data):
    text = header.encode()
    Path("raw").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return "raw"


def item(name, begin, end, shape="[1]"):
    return f'"{name}":{{"dtype":"F32","shape":{shape},"data_offsets":[{begin},{end}]}}'


def test_an_unpadded_header_in_any_order():
    header = f' {{{item("b", 4, 8)},"__metadata__":null,{item("a", 0, 4)}}}'
    ckavg(raw_file(header, struct.pack("2f", 1, 2)), "-o", "out")
    assert load_file("out") == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("items", "said"),
    [
        ([item("a", 0, 4), item("a", 4, 8)], "twice"),
        ([item("a", 0, 4), item("b", 0, 4)], "should start"),
        ([item("a", 4, 8)], "should start"),
        ([item("a", 0, 4)], "after its last"),
        ([item("a", 0, 8)], "does not fit"),
        ([item("a", 0, 8, "[-2]")], "not a list of sizes"),
        ([item("a", 0, 8, f"[{2**62},8]")], "impossibly large"),
    ],
)
def test_broken_headers(items, said):
    assert said in refused(
        raw_file("{" + ",".join(items) + "}", bytes(8)), "-o", "x", kind="corrupt"
    )


def test_inspect_shows_ties_and_the_optimizers_share():
    described = ckavg("inspect", save("a.pt", training_state(7)))
    assert (described["format"], described["step"], described["keys"]) == ("torch", 7, ["model"])
    assert described["ties"] == [["model.0.weight", "model.2.weight"]]
    assert described["bytes"] == {
        "weights": 4 * (64 + 6 * 8) + 8,
        "optimizer": 4 * (2 * (64 + 4 * 8) + 5),
        "other": 0,
    }


def test_diff_ranks_the_changes_and_names_what_it_cannot_compare():
    nan = torch.full((4,), torch.nan)
    a, b = save_models(
        {**model(1), "n": torch.ones(4), "s": torch.ones(1), "old": nan},
        {
            **model(1),
            "b": model(4)["b"],
            "c": model(2)["c"],
            "n": nan,
            "s": torch.ones(2),
            "new": nan,
        },
    )
    result = ckavg("diff", a, b)
    assert [(t["name"], t["relative_distance"], t["not_finite"]) for t in result["tensors"]] == [
        ("n", 0, 4),
        ("b", 3, 0),
        ("c", 1, 0),
    ]
    assert (result["only_in_a"], result["only_in_b"], result["incomparable"]) == (
        ["old"],
        ["new"],
        ["s"],
    )
    assert "3 of 4 tensors differ" in run("diff", a, b).stdout


def test_diff_is_not_drowned_by_masks_and_placeholders():
    def state(value):
        mask = torch.tensor([-1e4, -65504, -1e9, -torch.inf])
        return {**model(value), "mask": mask, "pos._float_tensor": torch.tensor([value * 1e20])}

    assert ckavg("diff", *save_models(state(2), state(3)))["relative_distance"] == 0.5
