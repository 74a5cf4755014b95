"""PyTorch's containers and pickles."""

import argparse
import collections
import fractions
import os
import pickletools
import sys
import types
import zipfile
from pathlib import Path

import numpy
import omegaconf
import pytest
import torch

from checkpoints import (
    assert_mean,
    assert_same,
    average,
    load,
    save,
    save_all,
    save_models,
    training_state,
)
from command import ROOT, ckavg, refused

# A cast makes ckavg write the pickle anew. Without one it copies the donor's.
EDITS = pytest.mark.parametrize("edit", [[], ["--dtype", "float64"]], ids=["copied", "edited"])


def rezip(path, compression, change=lambda name, data: data):
    with zipfile.ZipFile(path) as old:
        records = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        new.writestr(next(iter(records)).split("/")[0] + "/", b"")
        new.comment = b"zipped again"
        for name, data in records.items():
            if data is not None:
                new.writestr(name, data)


@pytest.mark.parametrize("edit", [[], ["--dtype", "float16", "--drop-optimizer"]])
def test_every_way_of_loading_works(edit):
    expected = average(save_all([training_state(1), training_state(2)]), *edit)
    assert_same(torch.load("out.pt", weights_only=True), expected)
    for calculated in (False, True):
        with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": calculated}):
            assert_same(torch.load("out.pt", mmap=True), expected)
    meta = torch.load("out.pt", map_location="meta")["model"]
    assert [t.shape for t in meta.values()] == [t.shape for t in expected["model"].values()]


@EDITS
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_other_content_passes_through(protocol, zipped, edit):
    shared = ["shared"]
    loop = ([],)
    loop[0].append(loop)
    plain = {
        "args": argparse.Namespace(lr=[0.1], arch="tiny", shared=shared),
        "numbers": [0, 255, 256, -1, 2**31, -(2**63), 2**200, 1e-300, 1j, fractions.Fraction(1, 3)],
        "text": ["", "naïve \udc80 😀", "x" * 300, b"\x00\xff", bytearray(b"ab")],
        "containers": [{1, 2}, frozenset({3}), (1, 2, 3, 4), collections.deque([1], 5), {(1,): 2}],
        "score": numpy.float64(0.25),
        "shared": shared,
        "long": "y" * 200_000,  # A legacy pickle is read in growing windows.
    }
    config = omegaconf.OmegaConf.create({"a": {"b": 1}, "c": "${a.b}"})
    states = [
        {"model": {"w": torch.full((3,), n)}, **plain, "cfg": config, "loop": loop}
        for n in (1.0, 3.0)
    ]
    paths = save_all(states, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)

    found = average(paths, *edit)
    assert zipfile.is_zipfile("out.pt") == zipped
    assert found["model"]["w"].tolist() == [2] * 3
    assert {key: found[key] for key in plain} == plain
    assert found["shared"] is found["args"].shared
    assert found["loop"][0][0] is found["loop"]
    assert found["cfg"].c == 1 and found["cfg"].a._get_parent() is found["cfg"]


@EDITS
def test_nothing_that_a_pickle_names_is_run(edit, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    module = types.ModuleType("not_installed")
    module.Vocab = type("Vocab", (), {"__module__": "not_installed"})
    monkeypatch.setitem(sys.modules, "not_installed", module)
    vocab = module.Vocab()
    vocab.words = ["a"]
    paths = save_all([{"model": {"w": torch.ones(2)}, "vocab": vocab, "trap": Trap()}] * 2)

    ckavg(*paths, "-o", "out.pt", *edit)
    assert not Path("sprung").exists()
    assert load("out.pt")["vocab"].words == ["a"]
    assert Path("sprung").exists()


def test_an_unedited_pickle_is_copied():
    average(save_all([training_state(1), training_state(2)]))
    pickled = zipfile.ZipFile("out.pt").read("archive/data.pkl")
    assert pickled == zipfile.ZipFile("0.pt").read("0/data.pkl")


def test_the_donor_decides_between_zip_and_legacy():
    states = [training_state(1), training_state(2)]
    paths = [
        save("old.pt", states[0], _use_new_zipfile_serialization=False),
        save("new.pt", states[1]),
    ]
    for order in (paths, paths[::-1]):
        assert_mean(average(order, "--drop-optimizer")["model"], [s["model"] for s in states])
        assert zipfile.is_zipfile("out.pt") == (order[0] == "new.pt")
    assert "legacy" in refused(*paths, "-o", "x", "--dtype", "float8_e5m2", kind="unsupported")


@EDITS
def test_files_from_python_2(edit, monkeypatch):
    monkeypatch.setattr(
        sys.modules["__main__"], "OldStyle", type("OldStyle", (), {}), raising=False
    )
    ckavg(*sorted((ROOT / "tests/fixtures/python2").glob("*.pt")), "-o", "out.pt", *edit)
    found = torch.load("out.pt", weights_only=False, encoding="latin1")
    assert len(found["model"]) == 7
    assert all((tensor == 2).all() for tensor in found["model"].values())
    assert found["model"]._metadata["1"] == {"version": 2}
    assert (found["args"].arch, found["old"].count) == ("café", 2**40)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_rezipped_files(compression):
    models = [{"w": torch.randn(300_000), "e": torch.empty(0)} for _ in range(2)]
    paths = save_models(*models)
    for path in paths:
        rezip(path, compression)
    average(paths)
    assert_mean(torch.load("out.pt", mmap=True)["model"], models)


def test_files_without_checksums():
    states = [training_state(1), training_state(2)]
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        paths = save_all(states)
    assert_mean(average(paths)["model"], [state["model"] for state in states])


def test_placeholder_data_gets_a_warning():
    with torch.serialization.skip_data():
        paths = save_models({"w": torch.ones(9)})
    assert "skip_data" in ckavg(*paths, "-o", "x")["warnings"][0]


@EDITS
def test_storages_from_a_gpu(edit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        paths = save_models({"w": torch.ones(2)}, {"w": torch.zeros(2)})
    assert average(paths, *edit)["model"]["w"].tolist() == [0.5, 0.5]
    opcodes = pickletools.genops(zipfile.ZipFile("out.pt").read("archive/data.pkl"))
    assert "cuda:3" in [argument for _, argument, _ in opcodes]


def test_variants_are_refused_by_name():
    torch.jit.script(torch.nn.Linear(2, 2)).save("script.pt")
    assert "TorchScript" in refused("script.pt", "-o", "x", kind="unsupported")

    (path,) = save_models({"w": torch.ones(2)})
    rezip(path, zipfile.ZIP_STORED, lambda name, data: b"big" if "byteorder" in name else data)
    assert "big-endian" in refused(path, "-o", "x", kind="unsupported")


@pytest.mark.parametrize(("data", "said"), [(None, "missing"), (b"1234", "should have 8 bytes")])
def test_a_storage_that_is_not_whole(data, said):
    (path,) = save_models({"w": torch.ones(2)})
    rezip(path, zipfile.ZIP_STORED, lambda name, old: data if name.endswith("data/0") else old)
    assert said in refused(path, "-o", "x", kind="corrupt")


@pytest.mark.heavy
def test_a_file_over_four_gibibytes():
    count = 2**30 + 1024
    # NumPy's zeros take no memory until they are written. `after` lands beyond 32-bit offsets.
    large = torch.from_numpy(numpy.zeros(count, numpy.float32))
    large[0], large[-1] = 1, 5
    try:
        save("large.pt", {"model": {"large": large, "after": torch.tensor([1.0, 2.0])}})
        save(
            "other.pt",
            {"model": {"large": torch.ones(1).expand(count), "after": torch.tensor([3.0, 4.0])}},
        )
        ckavg("large.pt", "other.pt", "-o", "out.pt", "--no-fsync")
        assert Path("out.pt").stat().st_size > 2**32
        assert zipfile.ZipFile("out.pt").testzip() is None
        found = torch.load("out.pt", mmap=True)["model"]
        assert found["large"][[0, 1, -2, -1]].tolist() == [1, 0.5, 0.5, 3]
        assert found["after"].tolist() == [2, 3]
    finally:
        for path in Path().iterdir():
            path.unlink()
