"""Outputs on disks that are shared, mounted or protected, and beside their own run."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from checkpoints import fairseq_state, load, save
from command import (
    BUILD,
    CKAVG,
    WRITES,
    ckavg,
    fault_env,
    refused,
    run,
    snapshot,
    stopped_midway,
    with_each_fault,
)
from formats import read_shards, write_shards

AVERAGE = ["run", "--last", "2", "-o", "out"]
NOBODY = 54321


@pytest.fixture
def folders():
    for step in (1, 2, 4):
        write_shards({name: torch.full((2,), float(step)) for name in "vw"}, f"run/step-{step}")


def staging(folder="."):
    return list(Path(folder).glob(".ckavg-staging-*"))


def as_a_user(*args):
    """Runs ckavg without root's power to write anywhere."""
    if os.geteuid() != 0:
        return run(*args)
    without = "-dac_override,-dac_read_search,-fowner"
    command = ["setpriv", f"--bounding-set={without}", f"--inh-caps={without}", CKAVG, *args]
    return subprocess.run(command, capture_output=True, text=True)


def with_mounts(script):
    """Runs a shell script that may mount things, and in which $0 is ckavg."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, CKAVG]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
@pytest.mark.parametrize(
    "output",
    [
        "run/checkpoint1.pt",
        "run/checkpoint_best.pt",
        "run/checkpoint_last.pt",
        "elsewhere.pt",
        "link/checkpoint1.pt",
    ],
)
@pytest.mark.parametrize(
    "selection",
    [
        ["run", "--last", 1],
        ["run", "--last", 1, "--pattern", r"checkpoint([3-9])\.pt"],
        ["run/checkpoint1.pt", "run/checkpoint3.pt", "--last", 1],
        ["--inputs", "run", "--num-epoch-checkpoints", 1],
    ],
    ids=["last", "pattern", "listed", "fairseq"],
)
def test_a_member_of_the_run_is_never_replaced(selection, output, overwrite):
    for name, step in [("1", 1), ("3", 3), ("_best", 1), ("_last", 3)]:
        save(f"run/checkpoint{name}.pt", fairseq_state(step, step))
    os.symlink(f"../{save('elsewhere.pt', fairseq_state(2, 2))}", "run/checkpoint2.pt")
    os.symlink("run", "link")
    refused(*selection, "-o", output, *overwrite, kind="usage")


def test_nor_is_a_folder_of_the_run_or_a_file_in_one(folders):
    for output in ("run/step-1", "run/step-1/", "run/step-1/model-00001-of-00002.safetensors"):
        assert "one of the run's" in refused(
            "run", "--last", 2, "-o", output, "--overwrite", kind="usage"
        )


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_an_earlier_average_in_the_run_is_replaced(zipped):
    for step in (1, 3):
        save(
            f"run/checkpoint{step}.pt",
            fairseq_state(step, step),
            _use_new_zipfile_serialization=zipped,
        )
    for count in (1, 2):
        ckavg("--inputs", "run", "--num-epoch-checkpoints", count, "-o", "run/model.pt")
    assert load("run/model.pt")["model"]["w"][0] == 2


def test_a_stray_in_the_run_needs_overwrite():
    for name in ("checkpoint1", "pretrained"):
        save(f"run/{name}.pt", fairseq_state(len(name), 1))
    command = ["run", "--last", 1, "-o", "run/pretrained.pt"]
    assert "--overwrite" in refused(*command, kind="usage")
    ckavg(*command, "--overwrite")
    assert load("run/pretrained.pt")["model"]["w"][0] == 11


def test_a_folder_does_not_replace_a_file_unasked(folders):
    Path("out").write_text("mine")
    assert "--overwrite" in refused(*AVERAGE, kind="usage")
    ckavg(*AVERAGE, "--overwrite")
    assert read_shards("out")["w"][0] == 3


@pytest.mark.parametrize("no_swap", ["", "1"], ids=["swapped", "renamed"])
@pytest.mark.parametrize("file", ["out/added.txt", "out/model.safetensors.index.json"])
@pytest.mark.heavy
def test_what_is_written_into_the_output_at_any_step_survives(folders, file, no_swap):
    def restore():
        ckavg("run/step-1", "-o", "out", "--overwrite", "--no-fsync")

    meddle = f"shell:if [ -d out ]; then echo mine > {file}; else touch absent; fi"
    command = [*AVERAGE, "--threads", 1]
    outcomes = set()
    for done in with_each_fault(
        command, meddle, WRITES + ",stat", restore, {"FAULT_NO_SWAP": no_swap}
    ):
        if Path("absent").exists():  # Between the two renames.
            os.remove("absent")
            continue
        assert snapshot(file) == b"mine\n" and not staging()
        assert read_shards("out")["w"][0] == (1 if done.returncode else 3)
        outcomes.add(done.returncode == 0)
    assert outcomes == ({True} if "added" in file else {True, False})


def test_a_file_that_is_saved_at_the_output_meanwhile_stays():
    command = [save("a.pt", fairseq_state(1, 1)), "-o", "out.pt"]
    with stopped_midway(*command) as process:
        save("out.pt", fairseq_state(42, 1))
    assert process.returncode == 1 and "changed meanwhile" in process.stderr.read()
    assert load("out.pt")["model"]["w"][0] == 42


def test_a_live_runs_staging_stays_where_locks_are_local_to_each_machine(folders):
    with stopped_midway(*AVERAGE) as process:
        ckavg("run/step-1", "-o", "other", env=fault_env("", "", 0) | {"FAULT_NO_LOCKS": "1"})
        assert len(staging()) == 1
    assert process.returncode == 0 and read_shards("out")["w"][0] == 3


@pytest.mark.parametrize("is_shared", [True, False])
def test_another_machines_staging_stays_on_a_shared_filesystem(folders, is_shared):
    for name in ("0badc0de-1-2-3-abcdef", "abcdef"):  # The second is the first release's.
        Path(f".ckavg-staging-{name}/new").mkdir(parents=True)
    ckavg(*AVERAGE, env=fault_env("", "", 0) | {"FAULT_NFS": "1" * is_shared})
    assert len(staging()) == (2 if is_shared else 0)


def test_what_a_killed_run_moved_aside_comes_back_even_if_its_name_is_taken(folders):
    ckavg("run/step-1", "-o", "out")
    killed = run(*AVERAGE, env=fault_env("signal:9", "rename", at=2) | {"FAULT_NO_SWAP": "1"})
    assert killed.returncode == -9 and not Path("out").exists()
    Path("out").write_text("mine")
    ckavg("run/step-1", "-o", "other")
    assert snapshot("out") == b"mine" and snapshot("out.kept-1") == snapshot("other")
    assert not staging()


@pytest.mark.parametrize("victim", ["", "/new", "/new/*-00001-*"])
def test_an_average_whose_staging_is_robbed_is_not_published(folders, victim):
    ckavg("run/step-1", "-o", "out")
    rob = fault_env(f"shell:rm -r .ckavg-staging-*{victim}", "fallocate", at=3)
    refused(*AVERAGE, "--threads", 1, kind="io", env=rob)


def test_a_replaced_output_keeps_its_group(folders):
    other_groups = [NOBODY] if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    assert other_groups, "this test needs a user with a second group"
    group = min(other_groups)
    for output in ("out", "out.safetensors"):
        ckavg("run/step-1", "-o", output)
        os.chown(output, -1, group)
        os.chmod(output, 0o2750)
        ckavg("run", "--last", 2, "-o", output)
        assert {path.stat().st_gid for path in [Path(output), *Path(output).glob("*")]} == {group}
        assert os.stat(output).st_mode & 0o7777 == 0o2750


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize("output", ["earlier", "locked/new", "locked/a/b", "file/below", "x" * 300])
def test_an_output_that_cannot_be_published_is_found_before_the_work(folders, output, dry_run):
    ckavg("run/step-1", "-o", "earlier")
    os.mkdir("locked")
    Path("file").touch()
    for folder in ("earlier", "locked"):
        os.chmod(folder, 0o555)
    before = snapshot(".")
    done = as_a_user("run", "--last", "2", "-o", output, *dry_run)
    assert done.returncode == 1 and "cannot" in done.stderr and output[:50] in done.stderr
    assert snapshot(".") == before


def test_a_folder_in_a_protected_one_is_written_in_place(folders):
    os.makedirs("home/out")
    os.chmod("home", 0o555)
    for count in ("1", "2"):
        assert as_a_user("run", "--last", count, "-o", "home/out").returncode == 0
    assert read_shards("home/out")["w"][0] == 3 and not staging("home/out")


def test_a_mount_point_is_an_ordinary_output_folder(folders):
    os.makedirs("volume/lost+found")
    os.mkdir("out")
    done = with_mounts("""mount --bind volume out
        "$0" run --last 1 -o out
        echo mine > out/added
        "$0" run --last 2 -o out --dry-run
        "$0" run --last 2 -o out
        "$0" search run -o out --maximize --scores '' --last 2 -- sh -c 'ls {} > /dev/null; echo 1'
        "$0" run --last 2 -o out""")
    assert done.returncode == 0, done.stderr
    ckavg("run", "--last", 2, "-o", "plain")
    assert snapshot("volume") == {**snapshot("plain"), "added": b"mine\n", "lost+found": {}}


def test_so_is_a_folder_that_came_with_a_containers_image(folders):
    for name in ("image/out", "scratch", "merged"):
        os.makedirs(name)
    done = with_mounts("""mount -t tmpfs tmpfs scratch
        mkdir scratch/upper scratch/work
        layers=lowerdir=image,upperdir=scratch/upper,workdir=scratch/work
        mount -t overlay overlay -o "$layers,userxattr" merged
        "$0" run --last 1 -o merged/out
        "$0" run --last 2 -o merged/out
        cp -r merged found""")
    assert done.returncode == 0, done.stderr
    ckavg(*AVERAGE)
    assert snapshot("found") == {"out": snapshot("out")}


@pytest.mark.parametrize("mount", ["volume out/data", "volume/file out.safetensors"])
def test_what_is_mounted_in_the_way_is_refused(folders, mount):
    ckavg(*AVERAGE)
    os.makedirs("out/data"), os.mkdir("volume")
    Path("volume/file").write_text("mine"), Path("out.safetensors").touch()
    output = mount.split()[1].split("/")[0]
    done = with_mounts(f'mount --bind {mount}; "$0" run --last 1 -o {output} --overwrite --dry-run')
    assert done.returncode == 1 and "mount" in done.stderr and "cannot replace" in done.stderr


@pytest.mark.heavy
def test_a_kill_in_a_mount_point_never_mixes_two_averages(folders):
    os.mkdir("volume"), os.mkdir("out")
    old, new = (snapshot(ckavg("run", "--last", n, "-o", f"plain{n}")["output"]) for n in (1, 2))
    with tempfile.TemporaryDirectory() as marks:
        for at in range(1, 200):
            mark = Path(marks, str(at))
            env = " ".join(f"{k}={v}" for k, v in fault_env("signal:9", WRITES, at, mark).items())
            done = with_mounts(f"""mount --bind volume out
                "$0" run --last 1 -o out --no-fsync
                env {env} "$0" run --last 2 -o out --no-fsync --threads 1 || true""")
            assert done.returncode == 0, done.stderr
            left = {name: data for name, data in snapshot("volume").items() if name[0] != "."}
            assert left.items() <= old.items() or left.items() <= new.items()
            ckavg("run/step-1", "-o", "volume/elsewhere", "--no-fsync")  # Any run there recovers.
            shutil.rmtree("volume/elsewhere")
            assert snapshot("volume") in (old, new)
            if not mark.exists():
                return
    pytest.fail("the command never got to its end")


def test_the_plain_posix_calls_do_the_same(folders):
    def posix(*args, **options):
        return subprocess.run([BUILD / "bin/ckavg_posix", *map(str, args)], **options).returncode

    ckavg("run", "--last", 2, "-o", "expected")
    assert posix("run/step-1", "-o", "out") == 0
    assert posix(*AVERAGE, env={**os.environ, **fault_env("signal:9", "pwrite")}) == -9
    assert len(staging()) == 1
    assert posix(*AVERAGE) == 0
    assert snapshot("out") == snapshot("expected") and not staging()
    ring = ["--window", 2, "--max-checkpoints-kept", 1, "--poll", 0.01, "--idle-exit", 0]
    assert posix("watch", "run", "--save-dir", "ring", *ring, "--", sys.executable, "-c", "") == 0
    assert [read_shards(path)["w"][0] for path in Path("ring").glob("averaged*")] == [3]
