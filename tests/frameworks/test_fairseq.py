"""A tiny transformer, trained by the real fairseq to copy its input."""

import os
import random
import re
import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from checkpoints import assert_mean, assert_same, load
from command import BUILD, CKAVG, ROOT, ckavg, wait_until
from manual import examples, follow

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
    for state in (found, *states):
        # These hold whatever was in memory, which may be NaN or overflow a plain sum.
        state["model"] = {k: v for k, v in state["model"].items() if "_float_tensor" not in k}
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
    assert (result["framework"], result["diagnostics"]) == ("fairseq", [])
    assert [item["step"] for item in result["inputs"]] == [400, 360, 350, 320]
    assert "last_optimizer_state" not in load("out.pt")
    assert bleu(data, "out.pt") > 80

    (best,) = ckavg(run, "--best", 1, "-o", "out.pt", "--strict")["inputs"]
    losses = [load(path)["extra_state"]["val_loss"] for path in run.iterdir()]
    assert load(best["path"])["extra_state"]["val_loss"] == min(losses)


def test_search_reproduces_its_score(data, run):
    validate = [
        data,
        "--task",
        "translation",
        "--batch-size",
        64,
        "--cpu",
        "--num-workers",
        0,
        "--log-format",
        "simple",
        "--path",
    ]
    regex = r"\| loss (\S+)"
    flags = ["-o", "best.pt", "--minimize", "--max-evals", 2, "--score-regex", regex]
    result = ckavg("search", run, *flags, "--", "fairseq-validate", *validate, "{}")
    assert (
        float(re.findall(regex, fairseq("validate", *validate, "best.pt"))[-1]) == result["score"]
    )


def test_the_recipes(data, run):
    os.symlink(run, "checkpoints")
    os.symlink(data, "data-bin")
    follow("docs/start.md", "A fairseq run")
    check_average("average.pt", [run / f"checkpoint{epoch}.pt" for epoch in (8, 7, 6, 5, 4)])

    # Each candidate starts fairseq anew, so the search gets a short run.
    os.unlink("checkpoints")
    os.mkdir("checkpoints")
    for epoch in (1, 8):
        os.link(run / f"checkpoint{epoch}.pt", f"checkpoints/checkpoint{epoch}.pt")
    follow("docs/search.md", "Finding the best average")
    check_average("best.pt", [run / "checkpoint8.pt"])
    assert "<svg" in Path("scores.svg").read_text()


@pytest.mark.parametrize(("options", "updates"), [([], 450), (["--drop-optimizer"], 50)])
def test_resuming_from_an_average(data, run, options, updates):
    ckavg(run, "--last", 2, "-o", "resumed/checkpoint_last.pt", *options)
    fairseq("train", data, *TRAINING.split(), "--max-epoch", 9, "--save-dir", "resumed")
    assert load("resumed/checkpoint9.pt")["optimizer_history"][-1]["num_updates"] == updates


def test_watch_follows_training(data):
    command = [CKAVG, "watch", "run", "--save-dir", "out", "--window", "2", "--poll", "0.1"]
    with subprocess.Popen(command) as watcher:
        try:
            fairseq("train", data, *TRAINING.split(), "--max-epoch", 3, "--save-dir", "run")
            wait_until(Path("out/averaged_checkpoint3_150.pt").exists)
        finally:
            watcher.terminate()
    assert len(list(Path("out").glob("averaged*"))) == 3
    for epoch in (2, 3):
        inputs = [f"run/checkpoint{n}.pt" for n in (epoch, epoch - 1)]
        check_average(f"out/averaged_checkpoint{epoch}_{50 * epoch}.pt", inputs)


def test_a_cmake_project_uses_the_installed_library(run):
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M))
    cmake, prefix = cache["CMAKE_COMMAND"], Path("prefix").absolute()
    Path("project").mkdir()
    Path("project/CMakeLists.txt").write_text(examples("docs/cpp-api.md", "cmake")[0])
    for name, source in zip(("files", "tensors"), examples("docs/cpp-api.md", "cpp")):
        Path(f"project/{name}.cpp").write_text(source)
    settings = [f"-D{name}={cache[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
    search_path = f"-DCMAKE_PREFIX_PATH={prefix};{cache['CMAKE_PREFIX_PATH']}"
    for step in (
        [cmake, "--install", BUILD, "--prefix", prefix],
        [cmake, "-S", "project", "-B", "built", "-G", "Ninja", *settings, search_path],
        [cmake, "--build", "built"],
        ["built/files", run],
    ):
        subprocess.run(step, check=True)
    check_average(
        "average.pt", [run / "checkpoint8.pt", run / "checkpoint_8_360.pt", run / "checkpoint7.pt"]
    )

    printed = subprocess.check_output(["built/tensors", run / "checkpoint8.pt"], text=True)
    assert printed.split()[::2] == list(load(run / "checkpoint8.pt")["model"])
    steps = [torch.load(f"step{n}.pt", weights_only=True)["model"] for n in range(5)]
    found = torch.load("trained.pt", weights_only=True)["model"]
    assert type(found) is OrderedDict and not torch.equal(steps[0]["weight"], steps[4]["weight"])
    assert_mean(found, steps)
    check_finds_the_transport("built/files")
    check_stands_alone(prefix / "bin" / "ckavg")


def check_stands_alone(executable):
    libraries = subprocess.check_output(["ldd", executable], text=True)
    assert str(ROOT) not in libraries and "torch" not in libraries and "not found" not in libraries
    subprocess.run([executable, "--version"], check=True)
    check_finds_the_transport(executable, "inspect")
    module = executable.parents[1] / "lib/ckavg/libckavg_transport.so"
    libraries = subprocess.check_output(["ldd", module], text=True)
    assert str(ROOT) not in libraries and "not found" not in libraries


def check_finds_the_transport(*command):
    """Nothing listens at that port, and only libcurl can find that out."""
    done = subprocess.run([*command, "http://127.0.0.1:9/run"], capture_output=True, text=True)
    assert "connect to server" in done.stderr, done.stderr
