"""NeMo's, NumPy's and Keras's files, and the trainers that keep their scores in text."""

import gzip
import os
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import ckavg as package
from checkpoints import assert_mean, assert_same, load, save
from command import chosen, ckavg, codes, refused, snapshot
from conformance import MODELS, write
from layouts import (
    read_hdf5,
    read_nemo,
    read_npz,
    write_hdf5,
    write_nemo,
    write_npz,
    write_speechbrain,
)

# A text file as people really save it.
SPELLINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
}
each_spelling = pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)


def full(value):
    return {"w": torch.full((2, 2), float(value))}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_run_of_lightning_checkpoints_gives_a_nemo_archive(form):
    for epoch in (1, 2, 6):
        state = {"state_dict": full(epoch), "epoch": epoch, "pytorch-lightning_version": "2"}
        save(f"run/Model--val_wer=0.{epoch}-epoch={epoch}.ckpt", state)
    assert "there are 0" in refused("run", "--last", 3, "-o", "out.nemo", kind="selection")
    write_nemo(full(2), "run/Model.nemo", form)
    for _ in range(2):  # The first average is no second archive to choose from.
        assert not codes(ckavg("run", "--last", 3, "-o", "run/Model-averaged.nemo"))
    assert_same(dict(read_nemo("run/Model-averaged.nemo")), full(3))
    refused("run", "--last", 3, "-o", "run/Model.nemo", "--overwrite", kind="usage")
    write_nemo({"other": torch.ones(2)}, "run/Model.nemo")
    assert "'other'" in refused("run", "--last", 3, "-o", "out.nemo", kind="mismatch")


def test_a_compressed_nemo_archive_is_refused_by_name():
    Path("old.nemo").write_bytes(gzip.compress(snapshot(write_nemo(full(1), "new.nemo"))))
    assert "gunzip" in refused("old.nemo", "-o", "out.nemo", kind="unsupported")


def test_numpy_arrays_in_any_order_and_compression():
    np.savez("a.npz", w=np.asfortranarray(np.arange(6.0).reshape(2, 3)), note="first", step=1)
    np.savez_compressed("b.npz", w=np.arange(6.0).reshape(2, 3) * 3, note="second", step=9)
    assert not codes(ckavg("a.npz", "b.npz", "-o", "out.npz"))
    found = np.load("out.npz")
    assert found.files == ["w", "note", "step"] and (found["note"], found["step"]) == ("first", 1)
    assert found["w"].tolist() == [[0, 2, 4], [6, 8, 10]]


@pytest.mark.parametrize("odd", [lambda x: np.array([x], ">f4"), lambda x: np.array({"w": x})])
def test_numpy_arrays_that_cannot_be_averaged_must_agree(odd):
    for i in (1, 2):
        np.savez(f"{i}.npz", w=np.ones(2), odd=odd(i))
    assert "'odd'" in refused("1.npz", "2.npz", "-o", "out.npz", kind="unsupported")


def test_arrays_beside_a_run_are_not_its_checkpoints():
    for epoch in (1, 2, 3):
        save(f"run/model_{epoch}.pt", full(epoch))
        write_npz(full(0), f"run/predictions_{epoch}.npz")
        write_hdf5(full(0), f"run/features_{epoch}.h5")
    assert chosen("run", "--last", 2) == ["model_3.pt", "model_2.pt"]


@each_spelling
def test_marian(spell):
    Path("run").mkdir()
    for update in (1000, 2000, 3000):
        settings = {"special:model.yml": torch.tensor([update % 7, 0], dtype=torch.int8)}
        write_npz({**full(update), **settings}, f"run/model.iter{update}.npz")
    for name in ("model.npz", "model.npz.optimizer.npz", "model.npz.best-bleu.npz"):
        write_npz({**full(0), **settings}, f"run/{name}")
    lines = [
        f"[2024-05-01 12:00:00] [valid] Ep. 1 : Up. {update} : {name} : {value} : new best\n"
        for update, scores in {1000: (5, 20), 2000: (4, 25), 3000: (3, 10)}.items()
        for name, value in zip(("ce-mean-words", "bleu"), scores)
    ]
    Path("run/valid.log").write_bytes(spell("".join(lines)))
    result = ckavg("run", "--best", 2, "--metric", "bleu", "-o", "out.npz")
    assert (result["framework"], codes(result)) == ("marian", [])
    assert read_npz("out.npz")["w"].eq(1500).all()
    assert chosen("run", "--best", 1, "--metric", "ce-mean-words") == ["model.iter3000.npz"]


def test_hdf5_with_large_groups_links_text_and_an_optimizer():
    for step in (1, 3):
        many = {f"layers/dense_{i}/vars/0": torch.full((2,), float(step + i)) for i in range(300)}
        with h5py.File(
            write_hdf5({**many, "optimizer/vars/0": torch.ones(2) * step}, f"{step}.h5"), "a"
        ) as file:
            file["tied"], file["soft"] = file["layers/dense_7/vars/0"], h5py.SoftLink("/layers")
            file["note"], file["layers/loop"] = f"step {step}", file["/"]
    assert not codes(ckavg("1.h5", "3.h5", "-o", "out.h5"))
    with h5py.File("out.h5") as file:
        assert [file[f"layers/dense_{i}/vars/0"][0] for i in range(300)] == list(range(2, 302))
        assert (file["tied"][0], file["optimizer/vars/0"][0], file["note"][()]) == (9, 1, b"step 1")


def test_hdf5_that_is_not_as_keras_writes_it_is_refused():
    with h5py.File("chunked.h5", "w") as file:
        file.create_dataset("w", data=np.ones(4), compression="gzip")
    with h5py.File("newer.h5", "w", libver="latest") as file:
        file["w"] = np.ones(4)
    assert "compressed" in refused("chunked.h5", "-o", "out.h5", kind="unsupported")
    assert "newer kind" in refused("newer.h5", "-o", "out.h5", kind="unsupported")


def test_an_earlier_average_among_hdf5_files_is_passed_over():
    Path("run").mkdir()
    for epoch in (1, 3):
        write_hdf5(full(epoch), f"run/epoch_{epoch}.weights.h5")
    for _ in range(2):
        assert not codes(ckavg("run", "--last", 2, "-o", "run/epoch_9.weights.h5"))
    assert_same(read_hdf5("run/epoch_9.weights.h5"), full(2))


@each_spelling
def test_speechbrain_goes_by_the_time_of_the_save_whatever_the_names(spell):
    for time, (name, score) in enumerate([("z", 9), ("2024-01-02+00", 7), ("a", 8)], 1):
        folder = Path(f"run/save/CKPT+{name}")
        write_speechbrain(full(time), folder)
        (folder / "CKPT.yaml").write_bytes(
            spell(f"# yamllint disable\nWER: {score}\nunixtime: {time}.5\n")
        )
        save(folder / "wav2vec2.ckpt", full(time * 10))
        save(folder / "adam.ckpt", {"state": {0: full(time)}, "param_groups": []})
        (folder / "counter.ckpt").write_text("1")
    assert chosen("run", "--best", 1) == ["CKPT+2024-01-02+00"]
    result = ckavg("run", "--last", 2, "-o", "out")
    assert (result["framework"], codes(result)) == ("speechbrain", [])
    assert_same([load("out/model.ckpt"), load("out/wav2vec2.ckpt")], [full(2.5), full(25)])
    assert_same(load("out/adam.ckpt")["state"][0], full(3))
    assert snapshot("out/counter.ckpt") == b"1"
    watch = [
        "watch",
        "run/save",
        "--save-dir",
        "ring",
        "--window",
        2,
        "--poll",
        0.01,
        "--idle-exit",
        0,
    ]
    assert_same(load(ckavg(*watch)["averages"][2]["output"] + "/model.ckpt"), full(2.5))


@pytest.mark.parametrize("notes", ["", "a: [", "WER: 1\nWER: 2\n"])
def test_yaml_that_says_nothing_clearly_is_refused(notes):
    write_speechbrain(full(1), "in", notes)
    assert "CKPT.yaml" in refused("in", "-o", "out", kind="corrupt")


@each_spelling
def test_wenet(spell):
    save("run/init.pt", full(0))
    for epoch, loss in enumerate([3, 1, 2, 4]):
        save(f"run/epoch_{epoch}.pt", full(epoch))
        notes = f"epoch: {epoch}\nloss_dict:\n  acc: 0.5\n  loss: {loss}.0\nstep: {epoch * 9 + 9}\n"
        Path(f"run/epoch_{epoch}.yaml").write_bytes(spell(notes + "lrs: !!python/tuple [1]\n"))
    os.symlink("epoch_3.pt", "run/final.pt")
    result = ckavg("run", "--best", 2, "-o", "run/avg_2.pt")
    assert (result["framework"], result["warnings"]) == ("wenet", [])
    assert_same(load("run/avg_2.pt"), full(1.5))


def test_sockeye_ranks_by_the_metric_in_its_arguments():
    for number in (1, 2):
        save(f"run/params.{number:05}", full(number))
    Path("run/metrics").write_text(
        "1\tbleu-val=0.3\tperplexity-val=9\n2\tbleu-val=0.2\tperplexity-val=8\n"
    )
    Path("run/args.yaml").write_text("optimized_metric: bleu\n")
    assert chosen("run", "--best", 1) == ["params.00001"]


@pytest.mark.parametrize("form", ["torch", "tensorflow", "zero3", "keras"])
def test_load_gives_arrays_by_name(form):
    found = package.load(write(form)[1])
    assert found.keys() == MODELS[1].keys()
    for name, tensor in MODELS[1].items():
        expected = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        assert_same(torch.from_numpy(found[name]), expected)


def test_average_into_a_live_module():
    def tied():
        module = torch.nn.Sequential(
            torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        )
        module[2].weight = module[0].weight
        return module.bfloat16()

    states = [tied().state_dict() for _ in range(3)]
    for step, state in enumerate(states):
        save(f"run/step_{step}.pt", {"model": state})
    module = tied()
    assert len(package.average_into(module, "run", last=2).inputs) == 2
    assert_mean(module.state_dict(), states[:0:-1])
    other = torch.nn.Linear(3, 3)
    before = other.weight.clone()
    with pytest.raises(package.CkavgError, match="weight"):
        package.average_into(other, "run", last=2)
    assert torch.equal(other.weight, before)
