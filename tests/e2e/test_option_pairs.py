"""Options that are refused together, or that warn of having no effect.

tests/differential checks the models that the other pairs give.
"""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import fairseq_state, load, save
from command import CKAVG, ROOT, ckavg, codes, refused, run, snapshot
from formats import write_shards
from layouts import read_zero, write_hdf5, write_npz, write_zero


def make_run(folder="run", steps=(100, 200, 300, 400)):
    return [save(f"{folder}/checkpoint_1_{s}.pt", fairseq_state(s, s)) for s in steps]


def value_of(result):
    return load(result["output"])["model"]["w"][0].item()


def test_every_option_that_shapes_an_average_declares_what_it_combines_with():
    table = (ROOT / "src/recipe/combinations.cpp").read_text()
    declared = set(re.findall(r'^ {6}\{"(--[\w-]+)', table, re.M))
    groups = re.findall(
        r"^ (?:Output|Content|Listed inputs') options:\n(.*?)\n\n",
        run("--help").stdout,
        re.M | re.S,
    )
    offered = set(re.findall(r"^ {6}(--[\w-]+)", "\n".join(groups), re.M))
    assert len(groups) == 3 and len(offered) > 15 and offered <= declared


def test_a_value_that_a_later_one_replaces_gives_a_warning():
    command = [*make_run(steps=(0, 4)), "-o", "out.pt", "--weights", "3,1"]
    assert codes(ckavg(*command, "--weights", "3,1", "--include", "w", "--include", ".")) == []
    result = ckavg(*command, "--weights", "1,3")
    assert codes(result) == ["no-effect"] and "3,1" in result["warnings"][0]
    assert value_of(result) == 3
    refused(*command, "--weights", "1,3", "--strict", kind="strict")
    assert codes(ckavg(*command, "--weights", "1,3", "--strict", "--allow", "no-effect")) == []


def test_such_a_warning_reaches_the_json_of_watch_and_search():
    make_run(steps=(1, 2))
    twice = ["--dtype", "float16", "--dtype", "float32"]
    watch = ["--save-dir", "out", "--window", 2, "--poll", 0.01, "--idle-exit", 0]
    assert codes(ckavg("watch", "run", *watch, *twice)) == ["no-effect"]
    search = ["search", "run", "-o", "best.pt", "--maximize", "--max-evals", 1, *twice]
    result = ckavg(*search, "--", "sh", "-c", "echo 1", "{}")
    assert codes(result) == ["no-effect"] and "--dtype=float16" not in result["command"]


def test_a_shard_size_that_nothing_uses_gives_a_warning():
    folders = [write_shards({n: torch.full((50,), v) for n in "vw"}, f"{v}") for v in (1.0, 2.0)]
    command = [*folders, "--max-shard-size", 250]
    assert codes(ckavg(*command, "-o", "same")) == ["no-effect"]
    assert codes(ckavg(*command, "-o", "split", "--format", "safetensors")) == []
    assert len(list(Path("split").glob("*.safetensors"))) == 2


def test_a_dtype_that_numpy_lacks_gives_a_warning():
    paths = [write_npz({"w": torch.full((2,), v)}, f"{v}.npz") for v in (1.0, 2.0)]
    assert codes(ckavg(*paths, "-o", "out.npz", "--dtype", "bfloat16")) == ["foreign-dtype"]
    assert codes(ckavg(*paths, "-o", "out.npz", "--dtype", "float16")) == []


def test_a_pattern_means_the_same_under_two_keys():
    def state(value):
        return {
            key: {n: torch.full((2,), value) for n in ("body", "head")} for key in ("model", "ema")
        }

    paths = [save(f"{value}.pt", state(value)) for value in (1.0, 3.0)]
    for keys in [], ["--key", "model", "--key", "ema"]:
        assert codes(ckavg(*paths, "-o", "out.pt", "--exclude", "^head", *keys)) == []
        found = {key: [t[0].item() for t in own.values()] for key, own in load("out.pt").items()}
        assert found == {"model": [2, 1], "ema": [2, 1]}


@pytest.mark.parametrize("weighting", [[], ["--weighting", "uniform"], ["--weighting", "ema:1"]])
def test_runs_weigh_the_same_however_long_they_are(weighting):
    make_run("long", (10, 20, 60))
    make_run("short", (100,))
    result = ckavg(
        "long", "short", "--per-run", "--last", 3, "--allow-fewer", *weighting, "-o", "o"
    )
    assert value_of(result) == pytest.approx((30 + 100) / 2)


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize("weighting", ["uniform", "ramp", "steps"])
def test_a_plan_gives_the_bytes_of_the_command_that_made_it(weighting, is_repeated):
    for folder, steps in ("a", (1, 2, 3)), ("b", (3, 6)):
        for step in steps:
            state = fairseq_state(step, step)
            state["model"]["counts"] = torch.arange(50) * (7 * step % 5)
            save(f"{folder}/checkpoint_1_{step}.pt", state)
    selection = ["a", "b", "--per-run", "--since", 0, "--weighting", weighting]
    output = ["--integers", "mean", "-o", "out.pt"]
    Path("plan.json").write_text(json.dumps(ckavg(*selection, *output)))
    expected = snapshot("out.pt")
    result = ckavg("--inputs-from", "plan.json", *(selection if is_repeated else []), *output)
    assert codes(result) == [] and snapshot("out.pt") == expected


def test_a_weighting_that_a_plan_overrules_gives_a_warning():
    make_run(steps=(1, 5))
    Path("plan.json").write_text(json.dumps(ckavg("run", "--last", 2, "-o", "out.pt")))
    result = ckavg("--inputs-from", "plan.json", "--weighting", "steps", "-o", "out.pt")
    assert codes(result) == ["no-effect"] and value_of(result) == 3


def ring_step(step, *options):
    (path,) = make_run(steps=[step])
    return ckavg("ring", path, "--save-dir", "out", "--epoch", 1, "--offset", step, *options)


@pytest.mark.parametrize("pruning", [[], ["--prune-inputs", "--max-checkpoints-kept", 1]])
def test_the_ring_counts_steps_from_the_checkpoint_before_its_window(pruning):
    for step in (100, 200, 300, 600):
        result = ring_step(step, "--window", 2, "--weighting", "steps", *pruning)
        assert codes(result) == []
    assert value_of(result) == (100 * 300 + 300 * 600) / 400


def test_the_ring_warns_if_it_never_learnt_that_step():
    for step in (100, 200, 300):
        ring_step(step, "--window", 2, "--prune-inputs", "--max-checkpoints-kept", 1)
    Path("run/checkpoint_1_200.pt").unlink()
    assert codes(ring_step(400, "--window", 2, "--weighting", "steps")) == ["long-first-step"]


def test_watch_remembers_the_step_of_a_checkpoint_that_the_trainer_deleted():
    watch = ["watch", "run", "--save-dir", "out", "--window", 2, "--weighting", "steps"]
    watch += ["--poll", 0.01, "--idle-exit", 0]
    paths = make_run(steps=(100, 200, 300))
    ckavg(*watch)
    for path in paths[:2]:
        Path(path).unlink()
    make_run(steps=[600])
    (result,) = ckavg(*watch)["averages"]
    assert value_of(result) == (100 * 300 + 300 * 600) / 400


def test_a_gap_that_the_rings_window_ignores_gives_a_warning():
    results = [ring_step(step, "--window", 2, "--min-gap", 50) for step in (1, 2)]
    assert [codes(result) for result in results] == [[], ["no-effect"]]


@pytest.mark.parametrize("name", ["checkpoint-12", "global_step12"])
def test_a_selection_never_chooses_among_the_files_of_one_checkpoint(name):
    model = {tensor: torch.ones(4, 4) for tensor in "vw"}
    folder = write_zero(model, name, stage=2) if "global" in name else write_shards(model, name)
    result = ckavg(folder, "--last", 1, "-o", "out")
    assert [item["path"] for item in result["inputs"]] == [name]


def test_a_running_average_warns_if_its_tensors_are_chosen_anew():
    ring_step(1, "--running", "mean")
    assert codes(ring_step(2, "--running", "mean", "--drop-optimizer")) == []
    assert codes(ring_step(3, "--running", "mean", "--include", "w")) == ["options-changed"]


def test_a_running_average_of_zero_is_never_kept_in_16_bits():
    def step(number, value, *options):
        path = write_zero({"w": torch.full((4, 4), value)}, f"run/global_step{number}", stage=2)
        return ["ring", path, "--running", 0.5, "--epoch", 0, "--offset", number, *options]

    done = run(*step(0, 1.0, "--save-dir", "refused", "--drop-optimizer"))
    assert done.returncode == 1 and "--running" in done.stderr
    assert "--format safetensors" in done.stderr
    values = [1.0, 1 + 2**-12]
    for number, value in enumerate(values, 1):
        whole = ckavg(*step(number, value, "--save-dir", "whole"))["output"]
        remedy = ["--save-dir", "alone", "--drop-optimizer", "--format", "safetensors"]
        alone = ckavg(*step(10 + number, value, *remedy))["output"]
    assert read_zero(whole)["w"].eq(1 + 2**-13).all()
    assert load_file(f"{alone}/model.safetensors")["w"].eq(1 + 2**-13).all()


def test_a_refusal_of_a_running_average_names_that_option():
    path = write_hdf5({"w": torch.ones(2, dtype=torch.float16)}, "1.weights.h5")
    done = run("ring", path, "--save-dir", "out", "--running", "mean", "--epoch", 0, "--offset", 1)
    assert done.returncode == 1 and "--running" in done.stderr and "--dtype" not in done.stderr


def test_a_closed_pipe_ends_the_command_quietly():
    save_file({f"layers.{i}.weight": torch.ones(1) for i in range(5000)}, "model.safetensors")
    pipe = subprocess.PIPE
    with subprocess.Popen([CKAVG, "inspect", "model.safetensors"], stdout=pipe, stderr=pipe) as ls:
        ls.stdout.readline()
        ls.stdout.close()
        assert ls.stderr.read() == b"" and ls.wait() == -signal.SIGPIPE
