import argparse
import os
import pickle
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import ckavg
from checkpoints import (
    assert_mean,
    fairseq_state,
    load,
    save,
    save_all,
    save_models,
    training_state,
)
from ckavg._options import AverageOptions, MergeOptions, RingOptions, SearchOptions
from command import fault_env, run
from manual import examples, follow


def test_average_gives_a_dataclass():
    save_models(
        {"a": torch.ones(1), "b": torch.ones(1)}, {"a": torch.zeros(1), "b": torch.zeros(1)}
    )
    os.rename("1.pt", "-1.pt")
    result = ckavg.average(
        ["0.pt", Path("-1.pt")], Path("-out.pt"), weights=[3, 1], exclude=["b"], quiet=False
    )
    assert result.output == "-out.pt"
    assert result.inputs[0] == ckavg.Input("0.pt", None, 0.75)
    assert result.tensors == ckavg.TensorCounts(averaged=1, kept=1, dropped=0)
    assert load("-out.pt")["model"] == {"a": 0.75, "b": 1}


def test_errors_and_warnings():
    paths = save_models({"w": torch.ones(1)}, {"w": torch.ones(2)})
    with pytest.raises(ckavg.CkavgError, match=r"'w' is \[1\]") as caught:
        ckavg.average(paths, "out.pt")
    assert pickle.loads(pickle.dumps(caught.value)).kind == "mismatch"
    with pytest.raises(ckavg.CkavgError, match="--lsat"):
        ckavg.average(paths, "out.pt", lsat=1)
    with pytest.warns(UserWarning, match="counted twice"):
        ckavg.average(["0.pt", "0.pt"], "out.pt")


def test_false_options_are_passed_on_or_rejected():
    for step, acc in (1, 0.1), (2, 0.9):
        save(f"run/step{step}.pt", {"model": {"w": torch.ones(1)}, "val_acc": acc})
    paths = ["run/step1.pt", "run/step2.pt"]
    result = ckavg.average(paths, "out.pt", weights=[1, 1], normalize=False, drop_optimizer=False)
    assert load("out.pt")["model"]["w"] == 2 and not result.normalized
    for options, step in ({"maximize": False}, 1), ({"maximize": False, "minimize": False}, 2):
        assert ckavg.average("run", "out.pt", best=1, **options).inputs[0].step == step
    for value in (False, None, []):
        with pytest.raises(ckavg.CkavgError, match="--normalise"):
            ckavg.average(paths, "out.pt", normalise=value)


def test_diagnostics_reach_python():
    (path,) = save_models({"w": torch.ones(1)})
    result = ckavg.average([path, path], "out.pt", strict=True, allow=["same-file"])
    assert result.diagnostics == [ckavg.Diagnostic("same-file", "note", result.notes[0])]
    assert (result.framework, result.inputs[0].distance) == (None, 0)


def test_the_version_is_the_commands():
    assert run("--version").stdout == f"ckavg {ckavg.__version__}\n"


@pytest.mark.parametrize(
    ("command", "options", "untyped"),
    [
        ("average", AverageOptions, "output inputs version send_weights"),
        ("ring", RingOptions, "save_dir window epoch offset score keep_best"),
        ("merge", MergeOptions, "output"),
        ("search", SearchOptions, "output ask send_weights jobs timeout score_regex score_key"),
    ],
)
def test_the_typed_options_are_the_commands(command, options, untyped):
    """The untyped ones are parameters of their own, or serve only a scorer that is a program."""
    flags = re.findall(r"^ {2,6}(?:-\w, )?--([\w-]+)", run(command, "--help").stdout, re.M)
    names = {flag.replace("-", "_") for flag in flags} - {"help", "json", *untyped.split()}
    positives = {name.removeprefix("no_") for name in names}
    assert set(options.__annotations__) == names | positives


def test_importing_it_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import ckavg, sys; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("bare", [False, True])
def test_average_checkpoints(bare):
    states = [{**training_state(seed), "args": argparse.Namespace(seed=seed)} for seed in (1, 2)]
    found = ckavg.average_checkpoints(save_all([s["model"] if bare else s for s in states]))
    assert type(found["model"]) is OrderedDict
    assert_mean(found["model"], [state["model"] for state in states])
    assert found.get("args") == (None if bare else states[0]["args"])


@pytest.mark.parametrize("auto_clear", [False, True])
def test_managed_checkpoints(auto_clear):
    managed = ckavg.ManagedCheckpoints(2, auto_clear)
    for name in ("a", "b", "./a", "c"):
        Path(name).touch()
        managed.append(name)
    assert managed.get_last_n(2) == ["./a", "c"] and managed.get_last_n(1) == ["c"]
    assert sorted(os.listdir()) == (["a", "c"] if auto_clear else ["a", "b", "c"])
    assert pickle.loads(pickle.dumps(managed)) == managed != ckavg.ManagedCheckpoints(2, auto_clear)
    for wrong in (
        lambda: managed.get_last_n(0),
        lambda: managed.get_last_n(3),
        lambda: type(managed)(0, True),
    ):
        with pytest.raises(ValueError):
            wrong()


def translate_args(**changes):
    defaults = {
        "save_dir": "run",
        "max_checkpoints_kept": 2,
        "no_epoch_checkpoints": False,
        "generate_bleu_eval_avg_checkpoints": 3,
        "log_verbose": False,
    }
    return argparse.Namespace(**{**defaults, **changes})


def translate_saves(save_average, args):
    managed = ckavg.ManagedCheckpoints(3, auto_clear=True)
    for epoch in range(1, 7):
        managed.append(save(f"run/checkpoint{epoch}.pt", fairseq_state(epoch, epoch)))
        yield save_average(
            args, {"epoch": epoch, "batch_offset": None, "last_checkpoints": managed}
        )


@pytest.mark.parametrize(("single", "value"), [(False, 5), (True, 6)])
def test_save_averaged_checkpoint(single, value, capsys):
    args = translate_args(no_epoch_checkpoints=single, log_verbose=single)
    *_, name = translate_saves(ckavg.save_averaged_checkpoint, args)
    assert name == "run/averaged_checkpoint6_None.pt"
    assert load(name)["model"]["w"][0] == value
    assert len(list(Path("run").glob("averaged*"))) == 2
    assert (name in capsys.readouterr().out) == single
    with pytest.raises(ckavg.CkavgError, match="cannot be 0"):
        next(
            translate_saves(ckavg.save_averaged_checkpoint, translate_args(max_checkpoints_kept=0))
        )


def test_the_later_name_of_translates_option():
    args = translate_args(num_avg_checkpoints=2)
    del args.generate_bleu_eval_avg_checkpoints
    *_, name = translate_saves(ckavg.save_averaged_checkpoint, args)
    assert load(name)["model"]["w"][0] == 5.5


def test_the_background_variant_returns_first_and_keeps_its_inputs(monkeypatch):
    gate = Path("gate.sh")
    gate.write_text(
        f"#!/bin/sh\nuntil [ -e open ]; do sleep 0.02; done\nsleep 0.2\n"
        f'exec "{ckavg.executable()}" "$@"\n'
    )
    gate.chmod(0o755)
    monkeypatch.setenv("CKAVG_EXECUTABLE", str(gate.absolute()))
    saves = translate_saves(
        ckavg.save_averaged_checkpoint_async, translate_args(max_checkpoints_kept=-1)
    )
    first = next(saves)
    assert not first.done()
    Path("open").touch()
    values = [load(future.result())["model"]["w"][0] for future in [first, *saves]]
    assert values == [1, 1.5, 2, 3, 4, 5]


def test_the_manuals_training_loop_survives_a_kill():
    Path("train.py").write_text(examples("docs/training-loops.md", "python")[0])
    # The same loop with nothing deleted and nothing killed gives the expected values.
    os.mkdir("reference")
    reference = Path("train.py").read_text().replace("prune_inputs=True", "prune_inputs=False")
    subprocess.run([sys.executable, "-c", reference], cwd="reference", check=True)

    # At the eleventh save, ckavg is killed as it writes the average, and the trainer with it.
    killer = Path("killer.sh")
    variables = " ".join(f"{k}={v}" for k, v in fault_env("signal:9", "pwrite", at=3).items())
    killer.write_text(
        f'#!/bin/sh\ncase "$*" in *epoch=11*) {variables} "{ckavg.executable()}" "$@"\n'
        f"kill -9 $PPID;;\n"
        f'*) exec "{ckavg.executable()}" "$@";; esac\n'
    )
    killer.chmod(0o755)
    env = {**os.environ, "CKAVG_EXECUTABLE": str(killer.absolute())}
    assert subprocess.run([sys.executable, "train.py"], env=env).returncode == -9
    subprocess.run([sys.executable, "train.py"], check=True)

    # It has nothing left to do.
    assert follow("docs/training-loops.md", "From a training loop")["done"] == 20
    assert set(os.listdir("run")) == {
        *(f"checkpoint{epoch}.pt" for epoch in range(16, 21)),
        *(f"averaged_checkpoint{epoch}_None.pt" for epoch in (19, 20)),
        "ckavg-ring.json",
        ".ckavg-ring.lock",
    }
    for epoch in (19, 20):
        window = [load(f"reference/run/checkpoint{epoch - age}.pt")["model"] for age in range(5)]
        assert_mean(load(f"run/averaged_checkpoint{epoch}_None.pt")["model"], window)


def test_managed_checkpoints_clear_all_the_files_of_a_tensorflow_prefix():
    ends = [".index", ".meta", ".data-00000-of-00002", ".data-00001-of-00002"]
    names = {f"ckpt-{step}{end}" for step in (1, 10) for end in ends} | {"ckpt-1.notes"}
    for name in names:
        Path(name).touch()
    managed = ckavg.ManagedCheckpoints(1, auto_clear=True)
    managed.append("ckpt-1")
    managed.append("ckpt-10")
    assert {path.name for path in Path().iterdir()} == names - {f"ckpt-1{end}" for end in ends}
