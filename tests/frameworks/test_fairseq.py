"""A tiny transformer, trained by the real fairseq to copy its input."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from checkpoints import assert_mean, assert_same, load
from command import ckavg

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

TRAINING = """--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32
--decoder-embed-dim 32 --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64 --dropout 0
--encoder-attention-heads 2 --decoder-attention-heads 2 --share-all-embeddings --optimizer adam
--lr 0.005 --batch-size 32 --cpu --num-workers 0 --log-format none"""


def fairseq(tool, *args):
    done = subprocess.run([f"fairseq-{tool}", *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rng = random.Random(0)
    prefixes = []
    for split, count in [("train", 1600), ("valid", 64), ("test", 64)]:
        lines = [" ".join(rng.sample("abcdefghijkl", rng.randint(4, 6))) for _ in range(count)]
        for language in ("src", "tgt"):
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n")
        prefixes += [f"--{split}pref", folder / split]
    fairseq(
        "preprocess",
        "-s",
        "src",
        "-t",
        "tgt",
        "--joined-dictionary",
        "--destdir",
        folder / "bin",
        *prefixes,
    )
    return folder / "bin"


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    saving = ["--save-dir", folder, "--save-interval-updates", 40, "--keep-best-checkpoints", 4]
    fairseq("train", data, *TRAINING.split(), "--max-epoch", 8, *saving)
    return folder


def check_average(path, inputs):
    found, states = load(path), [load(item) for item in inputs]
    assert_mean(found["model"], [state["model"] for state in states])
    assert found["cfg"] == states[0]["cfg"]
    assert_same(found["last_optimizer_state"], states[0]["last_optimizer_state"])


def bleu(data, path):
    text = fairseq("generate", data, "--path", path, "--cpu", "--beam", 1, "--num-workers", 0)
    return float(re.search(r"BLEU4 = ([\d.]+)", text)[1])


def best_files(run):
    return sorted(run.glob("checkpoint.best_loss_*.pt"), key=lambda p: float(p.stem.split("_")[-1]))


@pytest.mark.parametrize("series", ["epoch", "update", "best"])
def test_fairseqs_flags(data, run, series):
    expected = {
        "epoch": [run / f"checkpoint{epoch}.pt" for epoch in (8, 7, 6)],
        "update": [next(run.glob(f"checkpoint_*_{updates}.pt")) for updates in (360, 320, 280)],
        "best": best_files(run)[:3],
    }[series]
    inputs = run.glob("checkpoint.best*") if series == "best" else [run]
    result = ckavg("--inputs", *inputs, f"--num-{series}-checkpoints", 3, "--output", "out.pt")
    assert [Path(item["path"]) for item in result["inputs"]] == expected
    assert result["warnings"] == []
    check_average("out.pt", expected)
    assert bleu(data, "out.pt") > 80


def test_selection_by_what_is_stored(data, run):
    result = ckavg(run, "--last", 4, "-o", "out.pt", "--drop-optimizer", "--dtype", "float16")
    assert [item["step"] for item in result["inputs"]] == [400, 360, 350, 320]
    assert "last_optimizer_state" not in load("out.pt")
    assert bleu(data, "out.pt") > 80

    (best,) = ckavg(run, "--best", 1, "-o", "out.pt")["inputs"]
    losses = [load(path)["extra_state"]["val_loss"] for path in run.iterdir()]
    assert load(best["path"])["extra_state"]["val_loss"] == min(losses)
