"""Codes, --strict and --allow, and the warnings about the inputs as a whole."""

import json
import os
from pathlib import Path

import pytest
import torch

from checkpoints import fairseq_state, load, save, save_all, save_models
from command import ckavg, codes, refused, run, snapshot


def full(value):
    return {"w": torch.full((2,), float(value))}


def test_a_warning_has_a_code_that_allow_turns_into_a_note():
    (path,) = save_models(full(1))
    twice = [path, path, "-o", "out.pt"]
    result = ckavg(*twice)
    (warning,) = result["warnings"]
    assert result["diagnostics"] == [
        {"code": "same-file", "severity": "warning", "message": warning}
    ]
    assert f"warning: {warning} [same-file]" in run(*twice, "-q").stderr

    allowed = ckavg(*twice, "--allow", "nan", "--allow", "same-file", "--strict")
    assert (allowed["warnings"], allowed["notes"]) == ([], [warning])
    assert allowed["diagnostics"][0]["severity"] == "note"
    assert "Did you mean same-file?" in refused(*twice, "--allow", "same_file", kind="usage")


@pytest.mark.parametrize("flags", [[], ["--format", "torch"]])
def test_strict_publishes_nothing_even_if_the_warning_comes_from_the_sum(flags):
    paths = save_models(full(1), full("nan"))
    Path("out.pt").write_text("earlier")
    assert "[nan]" in refused(*paths, "-o", "out.pt", "--strict", *flags, kind="strict")


def test_a_strict_ring_deletes_nothing():
    def step(epoch, value, *more):
        path = save(f"run/{epoch}.pt", full(value))
        position = ["--epoch", epoch, "--offset", 0, "--max-checkpoints-kept", 1, "--prune-inputs"]
        return ["ring", path, "--save-dir", "run", "--window", 1, *position, *more]

    ckavg(*step(1, 1))
    refused(*step(2, "nan", "--strict"), kind="strict")
    save("run/1.pt", full(9))
    assert "[not-deleted]" in refused(*step(2, 2, "--strict"), kind="strict")


def test_strict_holds_for_watch_search_and_commit():
    for name, value in ("a", 1), ("b", "nan"):
        save(f"{name}/pytorch_model.bin", full(value))
    ckavg("a", "b", "-o", "out", "--part", "0/1")
    refused("commit", "-o", "out", "--strict", kind="strict")
    assert ckavg("commit", "-o", "out", "--strict", "--allow", "nan")["notes"]

    save("run/checkpoint1.pt", fairseq_state(1, 1))
    search = ["search", "run", "-o", "best.pt", "--maximize", "--strict", "--", "false", "{}"]
    assert "[command-failed]" in refused(*search, kind="strict")
    Path("run/checkpoint2.pt").write_text("cut short")
    watch = ["watch", "run", "--save-dir", "avg", "--window", 1, "--poll", 0.02, "--idle-exit", 0]
    assert codes(ckavg(*watch)) == ["input-left-out"]
    assert json.loads(run(*watch, "--strict", "--json").stdout)["error"]["kind"] == "strict"


def test_the_framework_and_the_distances_are_reported():
    paths = save_all([fairseq_state(2, 1), fairseq_state(4, 2)])
    result = ckavg(*paths, "-o", "out.pt")
    assert result["framework"] == "fairseq"
    assert [item["distance"] for item in result["inputs"]] == [0.5, 1]
    assert "distance 0.5" in run(*paths, "-o", "out.pt").stderr
    alone = ckavg(*save_models(full(1)), "-o", "out.pt")
    assert (alone["framework"], alone["inputs"][0]["distance"]) == (None, None)


def test_real_trainings_are_told_apart_by_their_weights():
    def train(seed, rate, steps):
        torch.manual_seed(seed)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 1))
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for batch in torch.randn(steps, 16, 8):
            optimizer.zero_grad()
            (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean().backward()
            optimizer.step()
        return save(f"{seed}-{rate}-{steps}.pt", model.state_dict())

    start, middle, end = (train(0, 0.01, steps) for steps in (1, 150, 300))
    assert codes(ckavg(start, middle, end, "-o", "out.pt")) == []
    assert codes(ckavg(end, train(1, 0.01, 300), "-o", "out.pt")) == ["unrelated"]
    assert "diverged" in codes(ckavg(middle, end, train(0, 3.0, 300), "-o", "out.pt"))


def test_a_list_out_of_order_is_weighed_as_listed_with_a_warning():
    paths = [save(f"net_{n}.pt", full(n)) for n in (10, 9)]
    assert codes(ckavg(*paths, "-o", "out.pt", "--weighting", "ramp")) == ["input-order"]
    assert load("out.pt")["w"][0] == pytest.approx((10 + 2 * 9) / 3)
    assert codes(ckavg(*paths[::-1], "-o", "out.pt", "--weighting", "ramp")) == []
    assert codes(ckavg(*paths, "-o", "out.pt")) == []


def test_listed_ranks():
    paths = [save(f"consolidated.0{rank}.pth", full(rank)) for rank in (0, 1)]
    assert codes(ckavg(*paths, "-o", "out.pt")) == ["ranks-averaged"]


def test_a_negative_variance():
    paths = save_models(*({"bn.running_var": torch.tensor([v, 1.0])} for v in (1.0, 0.1)))
    assert codes(ckavg(*paths, "-o", "x", "--weights", "-0.5,1.5")) == ["negative-variance"]
    assert codes(ckavg(*paths, "-o", "x", "--weights", "1.5,-0.5")) == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--weights", "3,1"],
        ["--weights", "0.1,0.7"],
        ["--weights", "3,1", "--no-normalize"],
        ["--weighting", "wsm", "--metadata-from", "last"],
    ],
    ids=" ".join,
)
def test_a_plan_is_followed_with_its_weights(flags):
    paths = save_all([{"model": {"w": torch.randn(99)}, "step": step} for step in (1, 2)])
    Path("plan.json").write_text(json.dumps(ckavg(*paths, *flags, "-o", "direct.pt")))
    ckavg("--inputs-from", "plan.json", "-o", "planned.pt")
    assert snapshot("planned.pt") == snapshot("direct.pt")


@pytest.mark.parametrize(
    ("files", "layout"),
    [
        (
            ["global_step{}/mp_rank_00_model_states.pt", "global_step{}/layer_01-model_states.pt"],
            "pipeline",
        ),
        (
            [
                "global_step{}/mp_rank_00_model_states.pt",
                "global_step{}/layer_0_expert_1_mp_rank_00_model_states.pt",
            ],
            "experts",
        ),
        (["checkpoint-{}/pytorch_model_fsdp_rank0.bin"], "FSDP"),
        (["model-{}.onnx"], "ONNX"),
        (["{}.pdparams"], "Paddle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layout_that_cannot_be_read_is_refused_by_its_name(files, layout):
    for path in (Path("run", file.format(step)) for file in files for step in (1, 2)):
        save(path, full(1))
        if path.suffix not in (".pt", ".ckpt"):
            path.write_text("some format of its own, of which nothing is known")
    assert layout in refused("run", "--last", 2, "-o", "x", kind="unsupported")


def test_help_and_a_mistyped_command():
    assert run("help").stdout == run("--help").stdout != ""
    assert run("help", "ring").stdout == run("ring", "--help").stdout
    assert "Did you mean search?" in refused("serach", "run", "--ask", kind="usage")
    os.rename(save("a.pt", full(1)), "serach")
    assert ckavg("serach", "-o", "out.pt")["inputs"][0]["path"] == "serach"


def test_diff_says_when_nothing_was_compared():
    paths = save_models(full(1), {"other": torch.ones(2)})
    assert "Nothing was compared" in run("diff", *paths).stdout
