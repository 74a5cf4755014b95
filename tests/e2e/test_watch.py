import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from checkpoints import fairseq_state, load, save
from command import CKAVG, ckavg, refused, wait_until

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
    checkpoint(20), checkpoint(40)
    catch_up()
    assert (averages()[20], averages()[40]) == (15, 30)


def test_a_command_that_was_cut_short_runs_again():
    checkpoint(2)
    with watching("--", "sh", "-c", "touch started; sleep 600"):
        wait_until(Path("started").exists)
    catch_up("--", *LOG_PATH)
    assert Path("log").read_text() == "at=out/averaged_checkpoint1_2.pt\n"


def test_a_failing_command_is_a_warning():
    checkpoint(2), checkpoint(4)
    result = catch_up("--", "false")
    assert len(result["averages"]) == 2 and "status 1" in result["warnings"][0]


def test_its_own_averages_in_the_run_are_not_inputs():
    checkpoint(2), checkpoint(4)
    catch_up("--save-dir", "run")
    assert catch_up("--save-dir", "run")["averages"] == []


def test_a_second_watcher_is_refused():
    os.mkdir("run")
    with watching():
        checkpoint(2)
        wait_until(
            lambda: averages() and "unannounced" not in Path("out/ckavg-ring.json").read_text()
        )
        wait_until(lambda: not list(Path("out").glob(".ckavg-staging-*")))
        assert "another ckavg" in refused(*WATCH, kind="io")
