"""Flags, streams and exit statuses, fairseq's among them."""

import os
import pty
import re
import time
from pathlib import Path

import pytest
import torch

from checkpoints import assert_same, fairseq_state, load, save, save_models
from command import chosen, ckavg, refused, run, stopped_midway


@pytest.fixture
def epochs():
    for epoch in (1, 2, 3, 9, 10, 11):
        save(f"run/checkpoint{epoch}.pt", fairseq_state(epoch, 100 * epoch))
    save("run/checkpoint_last.pt", fairseq_state(11, 1100))


def test_epochs_are_summed_from_the_newest(epochs):
    result = ckavg("--inputs", "run", "--num-epoch-checkpoints", 3, "--output", "out.pt")
    assert [(item["path"], item["step"]) for item in result["inputs"]] == [
        (f"run/checkpoint{epoch}.pt", 100 * epoch) for epoch in (11, 10, 9)
    ]
    found = load("out.pt")
    assert found["model"]["w"].tolist() == [10, 10]
    assert found["optimizer_history"] == [{"num_updates": 1100}]


def test_the_upper_bound(epochs):
    names = chosen("--inputs", "run", "--num-epoch-checkpoints=2", "--checkpoint-upper-bound=9")
    assert names == ["checkpoint9.pt", "checkpoint3.pt"]
    for epoch, updates in [(1, 50), (2, 150), (11, 1050)]:
        save(f"run/checkpoint_{epoch}_{updates}.pt", fairseq_state(0, updates))
    names = chosen("--inputs", "run", "--num-update-checkpoints=2", "--checkpoint-upper-bound=999")
    assert names == ["checkpoint_2_150.pt", "checkpoint_1_50.pt"]


def test_abbreviations(epochs):
    result = ckavg("--input", "run", "--num-epoch", 1, "--o", "out.pt", "--check", 2)
    assert result["inputs"][0]["path"] == "run/checkpoint2.pt"
    assert "could be" in refused("--in", "run", "--num", 1, "--out", "x", kind="usage")


def test_the_wrong_flag_for_the_files(epochs):
    message = refused("--inputs", "run", "--num-update-checkpoints", 5, "-o", "x", kind="selection")
    assert "asks for 5, but 'run' has 0 named checkpoint_<epoch>_<update>.pt" in message
    assert "6 named checkpoint<epoch>.pt, which --num-epoch-checkpoints selects" in message


@pytest.mark.parametrize(
    ("metric", "best"), [("bleu", ["6.9100", "2.0400"]), ("loss", ["0.6600", "2.0400"])]
)
def test_the_best_by_their_names(metric, best):
    name = f"checkpoint.best_{metric}_{{}}.pt".format
    paths = [save("run/" + name(s), fairseq_state(0, 1)) for s in ("0.6600", "2.0400", "6.9100")]
    for inputs in (paths, ["run"]):
        assert chosen("--inputs", *inputs, "--num-best-checkpoints", 2) == [name(s) for s in best]


def test_the_direction_of_an_unknown_metric_is_asked_for():
    paths = [save(f"checkpoint.best_zeta_{s}.pt", fairseq_state(0, 1)) for s in ("-1.5", "2.0")]
    flags = ["--inputs", *paths, "--num-best-checkpoints", 1]
    assert "--maximize" in refused(*flags, "-o", "x", kind="usage")
    assert chosen(*flags, "--minimize") == paths[:1]


@pytest.mark.parametrize(
    "flags",
    [
        *(
            [flag, count]
            for flag in ("--num-epoch", "--num-update", "--num-best", "--last", "--best")
            for count in ("0", "-1", "two")
        ),
        ["--num-epoch", "1", "--num-update", "1"],
        ["--checkpoint-upper-bound", "3"],
        ["--threads", "0"],
        ["--dtype", "int8"],
        ["--accumulate", "float16"],
        ["--metadata-from", "middle"],
        ["--weights", "1,2"],
        ["--weights", "nan"],
        ["--weights", "1", "--last", "1"],
        ["--weighting", "ema:2"],
        ["--exclude", "("],
        ["--pattern", "no group"],
        ["--metric", "loss"],
        ["--key"],
        ["--quiet=yes"],
        ["--unheard-of"],
    ],
    ids=" ".join,
)
def test_wrong_command_lines(epochs, flags):
    refused("--inputs", "run", "-o", "x", *flags, kind="usage")


def test_inputs_and_an_output_are_needed(epochs):
    assert run().returncode == 2
    refused("-o", "x", kind="usage")
    refused("run/checkpoint1.pt", kind="usage")
    assert "--last N" in refused("run", "-o", "x", kind="selection")


def test_paths_are_only_text():
    names = ["a,b c=d.pt", "$(touch x) 'q' \"é\".pt", "{}.pt", "-dash.pt"]
    for i, name in enumerate(names):
        with open(name, "wb") as file:
            torch.save({"w": torch.tensor([float(i)])}, file)
    result = ckavg("--inputs", *names[:3], "--output=new dir/o=1,2.pt", "--", names[3])
    assert [item["path"] for item in result["inputs"]] == names
    assert load("new dir/o=1,2.pt")["w"] == 1.5


def test_control_characters_never_reach_the_terminal():
    evil = "\x1b[2J\x9b\r"
    paths = save_models({evil: torch.tensor([torch.nan])})
    os.rename(paths[0], evil)
    other = save_models({evil: torch.ones(2), evil + "2": torch.ones(1)})[0]
    ring = ["--save-dir", evil + "ring", "--window", 2, "--epoch", 1, "--offset", 1]
    for command in (
        [evil, "-o", "out.pt"],
        [evil + "?", "-o", "out.pt"],
        [evil, other, "-o", "out.pt"],
        [evil, "-o", "out.pt", "--key", evil],
        [evil, "-o", "out.pt", "--" + evil],
        ["inspect", evil],
        ["inspect", "out.pt"],
        ["diff", evil, other],
        ["ring", evil, *ring, "--json"],
        ["search", evil, "-o", "best.pt", "--maximize", "--", "echo", "{}", evil],
    ):
        done = run(*command)
        assert "\\x1b[2J\\xc2\\x9b\\x0d" in done.stderr + done.stdout, command
        assert not set("\x1b\x9b\r") & set(done.stderr + done.stdout), command


def test_the_streams(epochs):
    done = run("average", "run", "--last", 2, "-o", "out.pt")
    assert done.stdout == "out.pt\n"
    assert "Averaged 2 checkpoints: 1 model tensor under 'model'." in done.stderr
    quiet = run("run", "--last", 2, "-o", "out.pt", "--quiet")
    assert (quiet.stdout, quiet.stderr) == ("out.pt\n", "")


def test_a_dry_run_reports_the_same_and_writes_nothing(epochs):
    planned = ckavg("run", "--last", 2, "-o", "new/out.pt", "--dry-run")
    assert os.listdir() == ["run"]
    assert planned == ckavg("run", "--last", 2, "-o", "new/out.pt")
    assert planned["bytes"] == Path("new/out.pt").stat().st_size


def test_help_and_version():
    assert re.fullmatch(r"ckavg \d+\.\d+\.\d+\n", run("--version").stdout)
    text = run("--help").stdout
    assert all(part in text for part in ("Selection options", "--num-epoch", "Examples:"))


def test_a_terminal_shows_progress():
    paths = save_models({"w": torch.ones(1_000_000)})
    screen, terminal = pty.openpty()
    with stopped_midway(*paths, "-o", "out.pt", stderr=terminal):
        time.sleep(0.3)  # So that the work lasts long enough for a bar.
    assert re.search(r"\[#*\.*\] +\d+% .* of 4.0 MB .*B/s .* left", os.read(screen, 9999).decode())


def test_thumts_flags_on_its_pytorch_files():
    for n in (1, 2, 9, 10):
        save(
            f"run/model-{n}.pt",
            {
                "step": 100 * n,
                "epoch": 1,
                "model": {"w": torch.full((2,), float(n))},
                "optimizer": {},
            },
        )
    Path("run/params.json").write_text("{}")
    ckavg("--path", "run", "--checkpoints", 3, "--output", "out", "--gpu", 0)
    assert sorted(os.listdir("out")) == ["average-0.pt", "ckavg.json", "params.json"]
    assert_same(
        load("out/average-0.pt"), {"step": 0, "epoch": 0, "model": {"w": torch.full((2,), 7.0)}}
    )


@pytest.mark.parametrize("command", ["", "ring", "watch", "search", "merge", "inspect", "diff"])
def test_the_brief_help_fits_one_screen(command):
    brief, whole = (run(*command.split(), flag).stdout for flag in ("-h", "--help"))
    assert len(brief.splitlines()) <= 40 and "Examples:" in brief
    assert set(re.findall(r"--[a-z-]+", brief)) <= set(re.findall(r"--[a-z-]+", whole))


def test_the_other_tools_flags_come_last_in_the_help():
    titles = re.findall(r"^ (\S.*) options:", run("--help").stdout, re.M)
    assert titles[-4:] == ["Run", "fairseq's", "OpenNMT-tf's", "THUMT's"]
