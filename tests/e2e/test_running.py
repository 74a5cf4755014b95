"""One average of a whole run, against torch's AveragedModel."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from checkpoints import fairseq_state, load, save
from command import WRITES, ckavg, codes, refused, with_each_fault

ONE_OF_EACH = ["--max-checkpoints-kept", 1, "--prune-inputs"]


def step_to(step, value, *more, running="mean"):
    path = save(f"run/checkpoint1_{step}.pt", fairseq_state(value, step))
    flags = ["--save-dir", "run", "--running", running, "--epoch", 1, "--offset", step]
    return ["ring", path, *flags, *more]


def value_of(result):
    return load(result["output"])["model"]["w"][0].item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("command", ["ring", "watch"])
@pytest.mark.parametrize("running", ["mean", 0.9])
def test_it_agrees_with_torch(running, command, dtype):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    oracle = AveragedModel(
        model, multi_avg_fn=None if running == "mean" else get_ema_multi_avg_fn(0.9)
    )
    flags = ["--save-dir", "out", "--running", running, "--no-fsync", "--max-checkpoints-kept", 1]
    for step in range(1, 13):
        state = {
            n: (t + 0.01 * torch.randn_like(t)).to(dtype) for n, t in model.state_dict().items()
        }
        model.load_state_dict(state)
        oracle.update_parameters(model)
        path = save(f"run/step_{step}.pt", {"model": state, "step": step})
        if command == "ring":
            assert codes(ckavg("ring", path, *flags, "--epoch", 1, "--offset", step)) == []
        elif step % 4 == 0:
            assert codes(ckavg("watch", "run", *flags, "--idle-exit", 0, "--poll", 0.02)) == []
        if step % 4 == 0:
            for older in set(Path("run").iterdir()) - {Path(path)}:
                older.unlink()
    (average,) = Path("out").glob("*.pt")
    assert_close(load(average)["model"], oracle.module.state_dict(), rtol=0, atol=2e-7)


def test_a_kill_at_any_call_counts_no_checkpoint_twice_or_never():
    ckavg(*step_to(1, 3, *ONE_OF_EACH))
    ckavg(*step_to(2, 6, *ONE_OF_EACH))
    third = step_to(3, 18, *ONE_OF_EACH)
    shutil.move("run", "before")

    def prepare():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("before", "run")

    for _ in with_each_fault(third, "kill", WRITES, prepare):
        assert value_of(ckavg(*third)) == 9
        assert value_of(ckavg(*step_to(4, 13, *ONE_OF_EACH))) == 10


def test_a_resume_goes_on_from_the_average_before_it():
    for step, value in [(1, 2), (2, 4), (3, 99), (4, 99)]:
        ckavg(*step_to(step, value))
    assert value_of(ckavg(*step_to(3, 6))) == 4
    assert value_of(ckavg(*step_to(4, 8))) == 5


def test_an_average_that_cannot_be_continued_is_said_to_be_and_kept():
    for step in (1, 2, 3):
        kept = ckavg(*step_to(step, step, "--max-checkpoints-kept", 1))["output"]
    result = ckavg(*step_to(2, 7, "--max-checkpoints-kept", 1))
    assert "running-restarted" in codes(result) and value_of(result) == 7
    assert value_of({"output": kept}) == 2
    Path(result["output"]).unlink()
    assert "running-restarted" in codes(ckavg(*step_to(5, 1)))


def test_an_average_that_was_taken_away_is_missed():
    ckavg(*step_to(1, 2))
    Path(ckavg(*step_to(2, 99))["output"]).rename("deployed.pt")
    result = ckavg(*step_to(3, 4))
    assert "input-left-out" in codes(result) and value_of(result) == 3


def test_what_it_does_not_go_with():
    ckavg(*step_to(1, 1))
    assert "of their own" in refused(*step_to(2, 2, running=0.5), kind="usage")
    assert "round away" in refused(*step_to(2, 2, "--dtype", "bfloat16"), kind="usage")
    refused(*step_to(2, 2, "--window", 2), kind="usage")
    for bad in (0, 1, "median"):
        refused(*step_to(2, 2, running=bad), kind="usage")


def test_two_decays_do_not_share_a_folder():
    ckavg(*step_to(1, 1, running=0.9))
    assert "of their own" in refused(*step_to(2, 2, running=0.5), kind="usage")
