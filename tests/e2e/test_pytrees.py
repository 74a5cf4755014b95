"""Orbax's format at its edges: other trees and grids, damage, and compressed data out of order."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tensorstore
import torch
from safetensors.torch import load_file

from checkpoints import assert_mean, assert_same, save_models
from command import ckavg, refused
from pytrees import read_flax, read_orbax, write_flax, write_orbax

NO_SCRATCH = {"TMPDIR": "/nonexistent"}


def models(shape=(40, 30)):
    start = torch.randn(shape)
    return [{"w": start + 0.01 * torch.randn(shape)} for _ in range(3)]


def database(path):
    base = f"file://{os.path.abspath(path)}/default/"
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


def edit_json(path, edit):
    fields = json.loads(Path(path).read_text())
    edit(fields)
    Path(path).write_text(json.dumps(fields))


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_large_chunks_of_any_grids_need_no_scratch_file(threads, output):
    states = models((1500, 1100))
    paths = [
        write_orbax(state, f"in{cuts}", cuts, cuts == 3) for state, cuts in zip(states, (2, 1, 3))
    ]
    ckavg(*paths, "-o", output, "--threads", threads, "--no-fsync", env=NO_SCRATCH)
    assert_mean(read_orbax(output) if output == "out" else load_file(output), states)


@pytest.mark.heavy
def test_reads_far_out_of_order_go_through_a_scratch_file():
    states = models((3000, 3000))
    (transposed,) = save_models({"w": states[0]["w"].t().contiguous().t()})
    command = [transposed, write_orbax(states[1], "in", 1), "-o", "out", "--buffer", "4MB"]
    assert "nonexistent" in refused(*command, kind="io", env=NO_SCRATCH)
    ckavg(*command, "--no-fsync")
    assert_mean(torch.load("out")["model"], states[:2])


def test_a_tree_of_several_levels_of_nodes():
    states = [{f"layer{n}": state["w"] for n in range(60)} for state in models((4, 4))]
    for number, state in enumerate(states):
        values = database(write_orbax(state, f"flat{number}"))
        shutil.copytree(
            f"flat{number}", f"in{number}", ignore=shutil.ignore_patterns("d", "*.ocdbt")
        )
        base = f"file://{os.getcwd()}/in{number}/default/"
        config = {"max_decoded_node_bytes": 400, "max_inline_value_bytes": 20 * number}
        deep = tensorstore.KvStore.open(
            {"driver": "ocdbt", "base": base, "config": config}
        ).result()
        with tensorstore.Transaction(atomic=True) as transaction:
            for key in values.list().result():
                deep.with_transaction(transaction)[key] = values[key]
        assert tensorstore.ocdbt.dump(deep.base).result()["versions"][-1]["root_height"] > 1
    ckavg("in0", "in1", "in2", "-o", "out")
    assert_mean(read_orbax("out"), states)


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_missing_chunk_is_damage_unless_the_saver_leaves_out_zeros(zarr3):
    state = models()[0]
    del database(write_orbax(state, "in", zarr3=zarr3))["w/c/1/0" if zarr3 else "w/1.0"]
    assert "lacks the chunk 'w/" in refused("in", "-o", "out", kind="corrupt")
    edit_json("in/default/_METADATA", lambda m: m.pop("store_array_data_equal_to_fill_value"))
    state["w"][20:, :15] = 0
    assert_same(read_orbax(ckavg("in", "in", "-o", "out")["output"]), state)


@pytest.mark.parametrize(
    ("edit", "kind", "said"),
    [
        (lambda chunk: chunk[:-9], "corrupt", "does not decompress"),
        (lambda chunk: bytes(len(chunk)), "corrupt", "does not decompress"),
        (lambda chunk: b"", "corrupt", "does not decompress"),
    ],
)
def test_a_damaged_chunk(edit, kind, said):
    values = database(write_orbax(models()[0], "in"))
    values["w/0.1"] = edit(values["w/0.1"])
    assert said in refused("in", "in", "-o", "out", kind=kind)


@pytest.mark.parametrize(
    ("fields", "kind", "said"),
    [
        ({"chunks": [20, 14]}, "corrupt", "lacks the chunk"),
        ({"chunks": [20, 16]}, "corrupt", "does not decompress"),
        ({"dtype": "<f2"}, "corrupt", "does not decompress"),
        ({"chunks": [0, 1]}, "corrupt", "do not fit"),
        ({"compressor": None}, "corrupt", "should have 1200"),
        ({"compressor": {"id": "blosc"}}, "unsupported", "blosc"),
        ({"order": "F"}, "unsupported", "order"),
        ({"dtype": ">f4"}, "unsupported", "unknown dtype"),
    ],
    ids=str,
)
def test_metadata_that_does_not_describe_the_chunks(fields, kind, said):
    write_orbax(models()[0], "in", ocdbt=False)
    edit_json("in/default/w/.zarray", lambda described: described.update(fields))
    assert said in refused("in", "in", "-o", "out", kind=kind)


def test_a_damaged_index_and_a_lost_item():
    write_orbax(models()[0], "in", zarr3=True)
    values = database("in")
    values["w/c/0/0"] = values["w/c/0/0"][:-1] + b"?"
    assert "index of the chunk 'w/c/0/0'" in refused("in", "-o", "out", kind="corrupt")
    manifest = Path("in/default/manifest.ocdbt")
    manifest.write_bytes(manifest.read_bytes()[:-1] + bytes([manifest.read_bytes()[-1] ^ 1]))
    assert "checksum" in refused("in", "-o", "out", kind="corrupt")
    manifest.unlink()
    assert "manifest.ocdbt" in refused("in", "-o", "out", kind="corrupt")
    Path("in/default/_METADATA").unlink()
    assert "_METADATA" in refused("in", "-o", "out", kind="corrupt")


def test_no_path_leaves_the_checkpoint():
    def climb(fields):
        fields["tree_metadata"]["('w',)"]["key_metadata"][0]["key"] = "../../secret"

    shutil.copytree(Path(write_orbax(models()[0], "in", ocdbt=False), "default/w"), "secret")
    edit_json("in/default/_METADATA", climb)
    assert "lead out of" in refused("in", "-o", "out", kind="corrupt")


def test_the_older_layout_is_refused_by_name():
    write_flax({"w": "PLACEHOLDER://w"}, Path(write_orbax(models()[0], "in"), "default/checkpoint"))
    assert "Orbax's older layout" in refused("in", "-o", "out", kind="unsupported")
    Path("in/default/_METADATA").unlink()
    assert "older" in refused("in/default", "-o", "out", kind="unsupported")


def moments(weights):
    return {"count": torch.tensor(1), "mu": weights, "nu": weights}


TREES = {
    "a wrapped state": (
        lambda w: {"state": {"params": w, "opt_state": w}, "config": {}},
        ["state.params"],
    ),
    "two states": (
        lambda w: {n: {"params": w, "opt_state": w} for n in "ab"},
        ["a.params", "b.params"],
    ),
    "a tuple": (lambda w: {"0": w, "1": {"0": moments(w)}}, ["0"]),
    "a model and its EMA": (lambda w: {"net": w, "net_ema": w}, ["net"]),
    "a model with a head beside it": (lambda w: {"model": w, "head": w}, [""]),
    "a layer called params": (lambda w: {"a": {"b": {"c": {"params": w}}}, "head": w}, [""]),
}


@pytest.mark.parametrize("tree", TREES)
def test_the_sets_of_a_tree_are_found_from_its_keys(tree):
    build, keys = TREES[tree]
    states = models()
    paths = [write_flax(build(state), f"{number}.msgpack") for number, state in enumerate(states)]
    assert ckavg("inspect", paths[0])["keys"] == keys
    ckavg(*paths, "-o", "out", "--strict")

    def check(node, in_optimizer):
        if "w" in node:
            assert_mean(node, states[:1] if in_optimizer else states)
        for key, child in node.items():
            if isinstance(child, dict):
                check(child, in_optimizer or key in ("opt_state", "mu", "nu"))

    check(read_flax("out"), False)
