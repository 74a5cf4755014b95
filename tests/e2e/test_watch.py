import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from checkpoints import fairseq_state, load, save
from command import CKAVG, ckavg, codes, refused, run, wait_until
from formats import read_shards, write_shards

WATCH = ["watch", "run", "--save-dir", "out", "--window", "2", "--poll", "0.02"]
LOG_PATH = [sys.executable, "-c", "import sys; print(sys.argv[1], file=open('log', 'a'))", "at={}"]


def checkpoint(step, value=None):
    return Path(save(f"run/checkpoint_1_{step}.pt", fairseq_state(value or step, step)))


def averages():
    paths = Path("out").glob("averaged*")
    return {int(p.stem.split("_")[-1]): load(p)["model"]["w"][0].item() for p in paths}


def catch_up(*more):
    return ckavg(*WATCH, "--idle-exit", 0, *more)


@contextmanager
def watching(*more):
    with subprocess.Popen([CKAVG, *WATCH, *more]) as process:
        try:
            yield
            assert process.poll() is None
        finally:
            process.terminate()


def test_it_picks_up_where_it_stopped():
    checkpoint(2), checkpoint(4)
    assert len(catch_up("--", *LOG_PATH)["averages"]) == 2
    assert catch_up("--", *LOG_PATH)["averages"] == []
    checkpoint(10)
    catch_up("--max-checkpoints-kept", 2, "--", *LOG_PATH)
    assert averages() == {4: 3, 10: 7}
    assert Path("log").read_text().split() == [
        f"at=out/averaged_checkpoint1_{n}.pt" for n in (2, 4, 10)
    ]
    assert catch_up()["averages"] == []


def test_it_waits_for_the_run_and_for_a_half_written_checkpoint():
    with watching():
        checkpoint(2)
        wait_until(lambda: averages() == {2: 2})
        whole = Path(save("whole.pt", fairseq_state(4, 4))).read_bytes()
        Path("run/checkpoint_1_4.pt").write_bytes(whole[:500])
        checkpoint(3)
        wait_until(lambda: 3 in averages())
        assert 4 not in averages()
        Path("run/checkpoint_1_4.pt").write_bytes(whole)
        wait_until(lambda: averages().get(4) == 3.5)


def test_it_copes_with_deletion():
    with watching():
        first, second = checkpoint(2), checkpoint(4)
        wait_until(lambda: 4 in averages())
        second.unlink()
        checkpoint(10)
        wait_until(lambda: averages().get(10) == 6)
    assert first.exists()


def test_a_damaged_checkpoint_is_left_out():
    checkpoint(2), checkpoint(10)
    bad = checkpoint(4, value=1234.5)
    bad.write_bytes(bad.read_bytes().replace(b"\x00\x50\x9a\x44", b"\x00\x50\x9a\x45"))
    assert "checkpoint_1_4.pt' is damaged" in catch_up()["warnings"][0]
    assert averages() == {2: 2, 10: 6}


def test_a_resumed_run_leaves_the_later_checkpoints_out():
    checkpoint(10), checkpoint(30, value=1000)
    catch_up()
    checkpoint(35, value=2000)  # No watch ever saw this one.
    os.utime("run/checkpoint_1_35.pt", (1, 1))
    checkpoint(20), checkpoint(40)
    first, second = catch_up()["averages"]
    assert (averages()[20], averages()[40]) == (15, 30)
    assert (codes(first), codes(second)) == (["resumed"], [])
    assert "'checkpoint_1_35.pt', 'checkpoint_1_30.pt'" in first["warnings"][0]


def folder(step):
    path = Path(write_shards({"w": torch.full((2,), float(step))}, f"run/step-{step}", 1))
    save(path / "optimizer.pt", {})
    return path


@pytest.mark.parametrize(
    "touch",
    [
        lambda: os.remove("run/step-1/optimizer.pt"),
        lambda: Path("run/step-3/results.json").write_text("{}"),
        lambda: subprocess.run(
            "cp -r run copy && rm -r run && mv copy run", shell=True, check=True
        ),
    ],
    ids=["stripped", "added_to", "copied"],
)
def test_only_new_weights_mean_a_resume(touch):
    folder(1), folder(2), folder(3)
    catch_up()
    touch()
    folder(5)
    (result,) = catch_up()["averages"]
    assert read_shards(result["output"])["w"][0] == 4 and result["warnings"] == []


def test_a_new_file_that_is_plainly_whole_is_not_waited_for():
    checkpoint(2), checkpoint(4)
    with watching("--poll", "600"):
        wait_until(lambda: averages() == {2: 2, 4: 3})


def test_a_trainer_that_keeps_only_the_window():
    with watching("--strict"):
        for step in range(1, 6):
            folder(step)
            # It strips the checkpoint before and deletes the one before that, while watch looks.
            Path(f"run/step-{step - 1}/optimizer.pt").unlink(missing_ok=True)
            shutil.rmtree(f"run/step-{step - 2}", ignore_errors=True)
            wait_until(Path(f"out/averaged_checkpoint0_{step}").exists)
            assert read_shards(f"out/averaged_checkpoint0_{step}")["w"][0] == max(step - 0.5, 1)


@pytest.mark.parametrize(
    ("deleted", "value", "expected"),
    [([4], 6, ["input-left-out"]), ([2, 4], 10, ["input-left-out", "window-not-full"])],
)
def test_it_says_why_a_window_is_not_the_newest_checkpoints(deleted, value, expected):
    checkpoint(2), checkpoint(4)
    catch_up()
    for step in deleted:
        os.remove(f"run/checkpoint_1_{step}.pt")
    checkpoint(10)
    (result,) = catch_up()["averages"]
    assert (averages()[10], codes(result)) == (value, expected)
    assert "checkpoint_1_4.pt" in result["warnings"][0]


@pytest.mark.parametrize(
    ("strays", "content"),
    [
        (["config.yaml"], None),
        (["model.onnx"], None),
        (["data.train.0.pt", "data.valid.0.pt"], [1]),
        (["resnet50.pt", "vgg16.pt"], {"features": torch.ones(3)}),
    ],
)
def test_it_waits_while_the_run_holds_only_strays(strays, content):
    for name in strays:
        path = Path(save(f"run/{name}", content))
        if content is None:
            path.write_text("some other program's file")
    with watching():
        wait_until(Path("out/.ckavg-ring.lock").exists)
        time.sleep(0.2)
        checkpoint(2), checkpoint(4)
        wait_until(lambda: averages() == {2: 2, 4: 3})


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (["--window", 3], [60, 59, 58]),
        (["--window", 2, "--min-gap", 7], [60, 53]),
        (["--best", 2], [30, 31]),
    ],
)
def test_a_long_run_is_caught_up_with(selection, expected):
    for step in range(1, 61):
        save(f"run/step{step}.pt", {**fairseq_state(step, step), "val_loss": abs(step - 30.4)})
    command = ["watch", "run", "--save-dir", "out", *selection, "--max-checkpoints-kept", 2]
    command += ["--poll", 0.01, "--idle-exit", 0, "--no-fsync"]
    results = ckavg(*command)["averages"]
    assert len(results) == 60 and [item["step"] for item in results[-1]["inputs"]] == expected
    assert sorted(averages()) == [59, 60] and ckavg(*command)["averages"] == []


@pytest.mark.heavy
def test_catching_up_costs_the_same_for_each_checkpoint():
    """It counts system calls and the bytes that they move, which unlike seconds do not vary."""

    def cost(count):
        for step in range(1, count + 1):
            save(f"run{count}/step{step}.pt", fairseq_state(step, step))
        command = [f"run{count}", "--save-dir", f"out{count}", "--window", 3, "--no-fsync", "-q"]
        script = '"$0" watch "$@" --poll 0.01 --idle-exit 0 > /dev/null; cat /proc/$$/io'
        text = subprocess.check_output(["sh", "-c", script, CKAVG, *map(str, command)], text=True)
        counts = dict(line.split(": ") for line in text.splitlines())
        return int(counts["syscr"]), int(counts["wchar"])

    (few_reads, few_bytes), (many_reads, many_bytes) = cost(100), cost(800)
    assert many_reads < 10 * few_reads and many_bytes < 20 * few_bytes


def test_a_command_that_was_cut_short_runs_again():
    checkpoint(2)
    with watching("--", "sh", "-c", "touch started; sleep 600"):
        wait_until(Path("started").exists)
    catch_up("--", *LOG_PATH)
    assert Path("log").read_text() == "at=out/averaged_checkpoint1_2.pt\n"


def test_an_average_that_a_link_leads_to_stays():
    checkpoint(2)
    catch_up()
    os.symlink("../out/averaged_checkpoint1_2.pt", "run/deployed")
    checkpoint(4), checkpoint(6)
    catch_up("--max-checkpoints-kept", 1)
    assert sorted(averages()) == [2, 6]


def test_a_failing_command_is_a_warning():
    checkpoint(2), checkpoint(4)
    result = catch_up("--", "false")
    assert len(result["averages"]) == 2 and "status 1" in result["warnings"][0]


def test_its_own_averages_in_the_run_are_not_inputs():
    checkpoint(2), checkpoint(4)
    catch_up("--save-dir", "run")
    assert catch_up("--save-dir", "run")["averages"] == []


def test_what_it_still_waits_for_when_it_falls_idle_is_an_error():
    assert "not a folder" in run(*WATCH, "--idle-exit", 0).stderr
    for name in ("fold0_step1", "fold0_step2", "fold1_step1", "fold1_step2"):
        save(f"run/{name}.pt", {"w": torch.ones(2)})
    assert "2 series" in refused(*WATCH, "--idle-exit", 0, kind="selection")


def test_a_second_watcher_is_refused():
    def statuses():
        state = json.loads(Path("out/ckavg-ring.json").read_text())
        return [average["status"] for average in state["averages"]]

    os.mkdir("run")
    with watching():
        checkpoint(2)
        # refused() checks that no file changes, so the first watcher must have finished writing.
        wait_until(lambda: averages() and statuses() == ["current"])
        wait_until(lambda: not list(Path("out").glob(".ckavg-staging-*")))
        assert "another ckavg" in refused(*WATCH, kind="io")
