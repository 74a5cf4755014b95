"""Each checkpoint holds one number, and a candidate's score is its distance from 0."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import ckavg as package
from checkpoints import fairseq_state, load, save, training_state
from command import CKAVG, ROOT, ckavg, codes, refused, run, wait_until

# It reads the zip by hand, since importing torch for each candidate would be slow.
SCORER = """
import glob, struct, sys, zipfile
# This candidate, and the next.
assert len(glob.glob("**/.ckavg-staging-*", recursive=True, include_hidden=True)) <= 2
value = struct.unpack("ff", zipfile.ZipFile(sys.argv[1]).read("archive/data/0"))[0]
print(value, file=open("calls", "a"))
exec(sys.argv[2])
print("epoch 3, loss:", abs(value))
"""


def scorer(twist=""):
    return ["--", sys.executable, "-c", SCORER, "{}", twist]


def make_run(*newest_first, folder="run"):
    for epoch, value in enumerate(reversed(newest_first), 1):
        save(f"{folder}/checkpoint{epoch}.pt", fairseq_state(value, epoch))


def search(*more, twist=""):
    return ckavg("search", "run", "-o", "best.pt", "--minimize", *more, *scorer(twist))


def calls():
    return len(Path("calls").read_text().split())


def epochs(inputs):
    return [int(Path(path).stem.removeprefix("checkpoint")) for path in inputs]


def test_the_best_window_is_published():
    make_run(6, -2, -4, 8, 12)
    result = search()
    assert [trial["score"] for trial in result["trials"]] == [6, 2, 0, 2, 4]
    assert (result["score"], result["baseline"], result["gain"], result["winner"]) == (0, 6, 6, 2)
    assert load("best.pt")["model"]["w"][0] == 0
    assert sorted(os.listdir()) == ["best.pt", "calls", "ckavg-scores.json", "run"]


def test_maximising_can_leave_the_single_checkpoint_the_winner():
    make_run(6, 6, 0)
    result = ckavg("search", "run", "-o", "best.pt", "--maximize", *scorer())
    assert (len(result["inputs"]), result["gain"]) == (1, 0)  # The tie goes to the smaller set.


def test_windows_grow_sparser_and_can_be_bounded():
    make_run(*range(20))
    assert [len(t["inputs"]) for t in search()["trials"]] == [
        1,
        2,
        3,
        4,
        5,
        6,
        7,
        8,
        10,
        12,
        15,
        18,
        20,
    ]
    assert len(search("--max-evals", 3)["trials"]) == 3
    assert len(search("--max-evals", 4, "--strategy", "greedy")["trials"]) == 3
    assert epochs(search("--last", 2, "--until", 9)["trials"][-1]["inputs"]) == [9, 8]


def test_the_greedy_soup():
    make_run(4, 2, -6, 40)
    result = search("--strategy", "greedy")
    assert [epochs(t["inputs"]) for t in result["trials"][4:]] == [[3, 4], [3, 2], [3, 2, 1]]
    assert (result["score"], epochs(item["path"] for item in result["inputs"])) == (2, [3])
    make_run(5, 3, -4, 40)
    assert search("--strategy", "greedy")["score"] == 0.5


def test_scores_are_not_paid_for_twice():
    make_run(6, -2, -4, 8)
    search("--max-evals", 2)
    assert [trial["cached"] for trial in search()["trials"]] == [True, True, False, False]
    assert search()["score"] == 0 and calls() == 4
    save("run/checkpoint2.pt", fairseq_state(5, 2))
    assert [trial["cached"] for trial in search()["trials"]] == [True, True, False, False]
    for other in (search(twist="pass"), search("--weighting", "ramp"), search("--scores", "")):
        assert not any(trial["cached"] for trial in other["trials"])


def test_scores_of_version_1_open():
    shutil.copytree(ROOT / "tests/fixtures/ring-v1", "run")
    shutil.copy(ROOT / "tests/fixtures/scores-v1.json", "ckavg-scores.json")
    for path in Path("run").iterdir():
        os.utime(path, ns=(0, 0))
    assert [(t["score"], t["cached"]) for t in search("--scorer-name", "fixture")["trials"]] == [
        (2, True),
        (1.5, True),
    ]


@pytest.mark.parametrize(
    ("twist", "said"),
    [
        ("print(0); sys.exit('out of memory')", "out of memory"),
        ("print('step 7 loss nan'); sys.exit()", "no finite score"),
        ("print(0); print('done with', sys.argv[1]); sys.exit()", "no finite score"),
        ("import time; print(0, flush=True); time.sleep(600)", "more than 3 s"),
    ],
)
def test_a_failure_never_counts_as_a_score(twist, said):
    make_run(6, -2, -4)
    result = search("--timeout", 3, twist=f"if value == 0: {twist}")
    assert result["score"] == 2 and result["trials"][2]["score"] is None
    assert said in result["trials"][2]["failure"]


def test_no_score_gives_no_output():
    make_run(1, 2)
    command = ["search", "run", "-o", "best.pt", "--minimize", "--"]
    assert "no candidate" in refused(*command, "false", "{}", kind="command")
    assert "cannot run" in refused(*command, "./absent", "{}", kind="command")
    assert "{}" in refused(*command, "true", kind="usage")
    assert "--maximize" in refused("search", "run", "-o", "x", *scorer(), kind="usage")
    refused("search", "run", "-o", "run/checkpoint1.pt", "--minimize", *scorer(), kind="usage")
    refused(
        "search",
        "run",
        "-o",
        "x",
        "--plot",
        "run/checkpoint1.pt",
        "--minimize",
        *scorer(),
        kind="usage",
    )


@pytest.mark.parametrize(
    ("printed", "more", "score"),
    [
        ("echo 1; echo 'BLEU4 = -2.5e1'; echo; echo 9 >&2", [], -25),
        ("printf '10%%\\r\\033[1macc: 0.75\\033[0m\\r\\n'", [], 0.75),
        ("echo '{\"top1\": 71.5}'", [], 71.5),
        (
            "echo 'loss 1' >&2; echo 'loss 2 | ppl 4' >&2; echo 8",
            ["--score-regex", r"loss (\S+)"],
            2,
        ),
        ("echo \"tensor(0.85, device='cuda:0')\"", [], 0.85),
        ('echo \'{"eval": {"f1": 3, "n": 9}}\'; echo bye', ["--score-key", "eval.f1"], 3),
        ("echo \"{'loss': np.float32(0.5), 'epoch': 3.0}\"", ["--score-key", "loss"], 0.5),
    ],
)
def test_reading_the_score(printed, more, score):
    make_run(1)
    result = ckavg("search", "run", "-o", "x", "--minimize", *more, "--", "sh", "-c", printed, "{}")
    assert result["score"] == score


@pytest.mark.parametrize(
    "line",
    [
        '{"loss": 0.5, "epoch": 3}',
        "accuracy 0.9 in 12 s",
        "27.5 (1000 samples)",
        "BLEU 27,5",
        "right: 45/50",
    ],
)
def test_an_ambiguous_line_is_not_read(line):
    make_run(1, 2)
    scoring = ["--", "sh", "-c", 'echo "$1"', "{}", line]
    assert "--score-" in refused("search", "run", "-o", "x", "--minimize", *scoring, kind="command")


@pytest.mark.parametrize(("line", "score"), [("loss 2 ppl 4", 4), ("loss=1.2 acc=0.9", 0.9)])
def test_doubtful_scores_are_warned_of(line, score):
    make_run(1, 2)
    scoring = ["--", "sh", "-c", f"echo {line}", "{}"]
    result = ckavg("search", "run", "-o", "x", "--minimize", *scoring)
    assert result["score"] == score
    assert {"ambiguous-score", "equal-scores"} <= set(codes(result))


def test_a_slow_scorer_is_shown_to_be_at_work():
    make_run(1)
    # It goes on only once ckavg has passed its line on, so nothing here is timed.
    script = "echo batch 7 of 9 >&2; until grep -q still log; do sleep 0.1; done; echo 0.5"
    search = [CKAVG, "search", "run", "-o", "x", "--minimize", "--timeout", "100"]
    with open("log", "w") as log:
        subprocess.run([*search, "--", "sh", "-c", script, "{}"], stderr=log, check=True)
    assert re.search(r"still scoring after \d+ s: batch 7 of 9", Path("log").read_text())


def test_the_mix_of_two_and_its_command():
    save("base.pt", fairseq_state(-3, 1))
    save("tuned.pt", fairseq_state(5, 2))
    mix = ["search", "base.pt", "tuned.pt", "-o", "best.pt", "--minimize", "--strategy", "mix"]
    result = ckavg(*mix, "--plot", "plot.svg", *scorer())
    assert (result["mix"], result["score"], result["baseline"]) == (0.375, 0, 5)
    assert all(t["score"] == pytest.approx(abs(8 * t["mix"] - 3)) for t in result["trials"])
    assert "tuned.pt" in "".join(ElementTree.parse("plot.svg").getroot().itertext())
    published = Path("best.pt").read_bytes()
    os.remove("best.pt")
    ckavg(*result["command"][1:])
    assert Path("best.pt").read_bytes() == published

    save("base.pt", fairseq_state(15, 1))
    assert ckavg(*mix, "--range", "1,2", *scorer())["mix"] == 1.5


def test_a_soup_of_runs_tells_them_apart():
    make_run(4, 50, folder="seed1")
    make_run(-4, 50, folder="seed2")
    soup = ["--per-run", "--last", 1, "--strategy", "greedy", "--minimize"]
    done = run("search", "seed1", "seed2", "-o", "best.pt", *soup, *scorer())
    assert load("best.pt")["model"]["w"][0] == 0
    table = done.stderr.split("\n\n")[0]
    assert "seed1/checkpoint2.pt" in table and "seed2/checkpoint2.pt" in table


def test_jobs_score_at_once_each_in_a_slot_of_its_own():
    make_run(6, -2, -4, 8)
    meet = 'mkdir "busy$1" && touch "seen$1" && until [ -e seen0 -a -e seen1 ]; do sleep 0.01; done'
    scoring = ["sh", "-c", f'{meet}; echo "$1" | wc -c; rmdir "busy$1"', "{}", "{slot}"]
    options = ["--minimize", "--jobs", 2, "--timeout", 100]
    result = ckavg("search", "run", "-o", "x", *options, "--", *scoring)
    assert [(len(t["inputs"]), t["score"]) for t in result["trials"]] == [
        (n, 2) for n in (1, 2, 3, 4)
    ]
    assert sorted(map(str, Path().glob("seen*"))) == ["seen0", "seen1"]


def test_only_the_winner_has_the_optimizer_unless_asked():
    for step in (1, 2):
        save(f"run/step_{step}.pt", training_state(step))

    def has_optimizer(path):
        return bool(load(path).get("optimizer"))

    for asked in (False, True):
        result = package.search(
            "run", "best.pt", score=has_optimizer, maximize=True, keep_optimizer=asked
        )
        assert [trial.score for trial in result.trials] == [asked] * 2 and has_optimizer("best.pt")


def test_a_checkpoint_that_is_rotated_away():
    make_run(6, -2, 5, -9)
    result = search(twist="import pathlib; pathlib.Path('run/checkpoint1.pt').unlink(True)")
    assert result["score"] == 2 and "input-left-out" in codes(result)


def test_a_live_model_is_scored_with_no_file_in_between():
    for step, value in enumerate([8.0, -4.0, -2.0, 6.0]):
        save(f"run/step_{step}.pt", {"model": {"weight": torch.full((300, 5000), value)}})
    model = torch.nn.Linear(5000, 300, bias=False)

    def score(live):
        assert live is model and os.listdir() == ["run"]
        return live.weight.detach().abs().max()

    result = package.search("run", "best.pt", score=score, model=model, minimize=True)
    assert [trial.score for trial in result.trials] == [6, 2, 0, 2]
    assert not model.weight.any()


def test_awkward_paths_stay_text():
    odd = "a 'b' \"c\" $(touch pwned) <d>&"
    for step, value in [(1, 9), (2, -4), (3, 2)]:
        save(f"{odd}/{odd}_step_{step}.pt", fairseq_state(value, step))
    output = f"{odd}/out/{odd}.pt"
    done = run(
        "search",
        odd,
        "-o",
        output,
        "--minimize",
        "--weighting",
        "ramp",
        "--exclude",
        "x y",
        "--plot",
        "plot.svg",
        *scorer(),
    )
    assert done.stdout == output + "\n", done.stderr
    assert f"{odd}_step_3.pt alone" in "".join(ElementTree.parse("plot.svg").getroot().itertext())

    published = Path(output).read_bytes()
    os.remove(output)
    line = done.stderr.split("To make it again: ")[1]
    env = {**os.environ, "PATH": f"{Path(CKAVG).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", line], env=env, check=True)
    assert Path(output).read_bytes() == published
    assert not Path("pwned").exists()


def test_ctrl_c_stops_the_scorer_and_cleans_up():
    make_run(1, 2)
    command = [
        "search",
        "run",
        "-o",
        "best.pt",
        "--minimize",
        "--",
        "sh",
        "-c",
        "sleep 600 & echo $! > p; mv p pid; wait",
        "{}",
    ]
    process = subprocess.Popen(
        [CKAVG, *command], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(Path("pid").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT
    status = Path(f"/proc/{int(Path('pid').read_text())}/cmdline")
    wait_until(lambda: not status.exists() or not status.read_bytes())
    assert sorted(os.listdir()) == ["pid", "run"]


def test_from_python():
    make_run(6, -2, -4, 8)

    def score(path):
        value = load(path)["model"]["w"][0]
        assert value != 2, "a bad\ncandidate"
        return value.abs()

    with pytest.warns(UserWarning, match="AssertionError"):
        result = package.search("run", "best.pt", score=score, minimize=True)
    assert [trial.score for trial in result.trials] == [6, None, 0, None]
    assert (result.gain, len(result.average.inputs)) == (6, 3)

    def interrupt(path):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        package.search("run", "other.pt", score=interrupt, minimize=True, strategy="greedy")
    assert sorted(os.listdir()) == ["best.pt", "run"]
