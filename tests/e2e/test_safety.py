"""Bad inputs, and outputs that must not be lost."""

import gzip
import os
import pickle
import resource
import signal
import zipfile
from pathlib import Path

import pytest
import torch

from checkpoints import assert_mean, load, save, save_all, save_models
from command import ckavg, fault_env, refused, run, snapshot, stopped_midway
from formats import read_shards, write_shards


@pytest.fixture
def inputs():
    Path("out.pt").write_text("an earlier output")
    return save_models({"w": torch.full((200_000,), 1.0)}, {"w": torch.full((200_000,), 3.0)})


def flip_a_bit(path, tensor):
    data = bytearray(Path(path).read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 3] ^= 0x40
    Path(path).write_bytes(data)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[4:6], lambda t: t[::2]], ids=["whole", "slice", "strided"]
)
def test_a_flipped_bit_in_a_weight(victim, view):
    stored = [torch.randn(10), torch.randn(10)]
    paths = save_models(*({"w": view(t)} for t in stored))
    flip_a_bit(paths[victim], stored[victim])
    message = refused(*paths, "-o", "x", kind="corrupt")
    assert f"'{victim}.pt' is damaged: record '{victim}/data/0'" in message
    ckavg(*paths, "-o", "x", "--no-verify")


def test_a_flipped_bit_in_what_is_copied():
    states = [{"model": {"w": torch.ones(1)}, "optimizer": {"m": torch.randn(9)}} for _ in range(2)]
    paths = save_all(states)
    flip_a_bit(paths[1], states[1]["optimizer"]["m"])
    ckavg(*paths, "-o", "out.pt")  # Only the donor's optimizer is read.
    assert "data/1" in refused(*paths[::-1], "-o", "out.pt", kind="corrupt")
    ckavg(*paths[::-1], "-o", "out.pt", "--no-verify")
    assert zipfile.ZipFile("out.pt").testzip() is not None  # The damage is not hidden.


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:3], "few bytes"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: bytes(len(data)), "zeros"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS"),
        (lambda data: b"<!DOCTYPE html><html><body>403 Forbidden</body></html>", "HTML"),
        (gzip.compress, "compressed"),
        (lambda data: pickle.dumps(list(range(99))), "plain pickle"),
    ],
)
def test_what_is_not_a_checkpoint_is_described(inputs, spoil, said):
    Path("1.pt").write_bytes(spoil(Path("1.pt").read_bytes()))
    message = refused(*inputs, "-o", "out.pt", kind="corrupt")
    assert "'1.pt'" in message and said in message


def test_other_bad_inputs():
    (legacy,) = save_models({"w": torch.ones(999)}, _use_new_zipfile_serialization=False)
    os.truncate(legacy, 2000)
    assert "'0.pt' is truncated" in refused(legacy, "-o", "x", kind="corrupt")
    with zipfile.ZipFile("arrays.zip", "w") as archive:
        archive.writestr("notes.txt", "text")
    assert "not a PyTorch checkpoint" in refused("arrays.zip", "-o", "x", kind="corrupt")
    assert "'absent.pt'" in refused("absent.pt", "-o", "x", kind="io")
    os.mkfifo("pipe")
    assert "pipe" in refused("pipe", "-o", "x", kind="io")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_output_may_not_be_an_input(inputs, link):
    output = "./1.pt"
    if link:
        link("1.pt", output := "link.pt")
    assert "would be lost" in refused(*inputs, "-o", output, kind="usage")


def test_the_output_must_be_able_to_be_a_file(inputs):
    os.mkdir("folder")
    os.mkfifo("pipe")
    for output in ("folder", "pipe"):
        refused(*inputs, "-o", output, "--overwrite", kind="usage")
    refused(*inputs, "-o", "out.pt/below", kind="io")


def test_replacing_a_link_spares_its_target(inputs):
    os.symlink("out.pt", "best.pt")
    ckavg(*inputs, "-o", "best.pt")
    assert Path("out.pt").read_text() == "an earlier output"


def test_a_private_output_stays_private(inputs):
    os.chmod("out.pt", 0o600)
    ckavg(*inputs, "-o", "out.pt")
    assert os.stat("out.pt").st_mode & 0o777 == 0o600


def test_the_same_file_twice_counts_twice(inputs):
    (warning,) = ckavg(*inputs, "./1.pt", "0.pt", "-o", "out.pt")["warnings"][:1]
    assert "'./1.pt' is the same file as '1.pt'" in warning
    ckavg("0.pt", "1.pt", "1.pt", "1.pt", "-o", "out.pt")
    assert load("out.pt")["model"]["w"][0] == 2.5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_earlier_output(inputs, number):
    before = snapshot(".")
    done = run(
        *inputs,
        "-o",
        "out.pt",
        env=fault_env(f"signal:{number:d}", "pwrite", at=2),
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert done.returncode == -number
    assert snapshot(".") == before


def test_a_size_limit_leaves_the_earlier_output(inputs):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "too large" in refused(*inputs, "-o", "out.pt", kind="io", preexec_fn=limit)


@pytest.mark.parametrize("call", ["fallocate", "pwrite", "fsync"])
def test_a_full_disk_leaves_the_earlier_output(inputs, call):
    message = refused(*inputs, "-o", "out.pt", kind="io", env=fault_env("errno:28", call))
    assert "'out.pt': No space left" in message


def test_a_kill_leaves_the_earlier_output_and_the_next_run_cleans_up(inputs):
    done = run(*inputs, "-o", "out.pt", env=fault_env("signal:9", "pwrite", at=2))
    assert done.returncode == -9
    assert Path("out.pt").read_text() == "an earlier output"
    assert len(os.listdir()) == 4
    ckavg(*inputs, "-o", "out.pt")
    assert sorted(os.listdir()) == ["0.pt", "1.pt", "out.pt"]


def rewrite_in_place(path):
    with open(path, "r+b") as file:
        file.seek(500_000)
        file.write(b"new!")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    ("meddle", "said"),
    [
        (os.remove, None),
        (lambda path: os.replace(save("new.pt", {}), path), None),
        (lambda path: os.truncate(path, 300_000), "truncated while"),
        (rewrite_in_place, "changed while"),
    ],
    ids=["deleted", "replaced", "truncated", "rewritten"],
)
def test_an_input_that_changes_midway(meddle, said, zipped):
    models = [{"w": torch.full((200_000,), n)} for n in (1.0, 3.0)]
    paths = save_models(*models, _use_new_zipfile_serialization=zipped)
    os.utime("1.pt", (0, 0))
    with stopped_midway(*paths, "-o", "out.pt", "--threads", "1") as process:
        meddle("1.pt")
    if said:
        assert (
            process.returncode == 1
            and "'1.pt' " in (error := process.stderr.read())
            and said in error
        )
        assert sorted(os.listdir()) == paths
    else:
        assert (load("out.pt")["model"]["w"] == 2).all()


def test_a_live_runs_staging_is_left_alone(inputs):
    with stopped_midway(*inputs, "-o", "out.pt") as process:
        ckavg("0.pt", "-o", "out.pt")
    assert process.returncode == 0 and load("out.pt")["model"]["w"][0] == 2


def test_a_failing_disk_cannot_hide_that_the_output_is_an_input(inputs):
    before = snapshot(".")
    for at in range(1, 80):
        done = run(*inputs, "-o", "./1.pt", env=fault_env("errno:5", "stat", at))
        assert done.returncode != 0 and snapshot(".") == before
    assert "would be lost" in done.stderr  # So the last fault came after every call.


def test_more_threads_than_files_may_be_open():
    model = {f"w{i}": torch.full((100_000,), float(i)) for i in range(100)}
    write_shards(model, "a", 100)

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    ckavg("a", "a", "a", "-o", "out", "--threads", 64, "--no-fsync", preexec_fn=few_files)
    assert_mean(read_shards("out"), [model])


def test_a_deleted_working_folder():
    home = Path.cwd()
    for step in (1, 3):
        write_shards({"w": torch.full((2,), float(step))}, f"run/step{step}", 1)
    position = ["--window", 2, "--epoch", 1, "--offset", 1]
    for command in (
        [home / "run", "--last", 2, "-o", home / "out"],
        [*home.glob("run/*"), "-o", home / "out"],
        ["ring", *sorted(home.glob("run/*")), "--save-dir", home / "ring", *position],
    ):
        os.mkdir("gone")
        result = ckavg(*command, cwd="gone", preexec_fn=lambda: os.rmdir(home / "gone"))
        assert read_shards(result["output"])["w"][0] == 2


def test_parts_of_an_output_with_the_longest_name():
    write_shards({"v": torch.ones(2), "w": torch.ones(2)}, "a")
    for part in ("0/2", "1/2"):
        ckavg("a", "-o", "é" * 125, "--part", part)
    ckavg("commit", "-o", "é" * 125)
    assert sorted(os.listdir()) == ["a", "é" * 125] and set(read_shards("é" * 125)) == {"v", "w"}
