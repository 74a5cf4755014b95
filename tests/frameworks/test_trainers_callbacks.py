"""The callbacks, in the real Trainer and Lightning. Expected values are of the live models."""

import copy
import csv
import functools
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

import ckavg
import loopback
from checkpoints import assert_mean, assert_same, load
from ckavg.callbacks import LightningCallback, TrainerCallback
from command import CKAVG, chosen, wait_until
from command import ckavg as command
from tiny_models import BATCHES, DATA, TOKENS, Regression, arguments_for, tiny_gpt2
from two_ranks import on_two_ranks


@pytest.fixture(autouse=True)
def no_warning_of_ours(recwarn):
    yield
    assert [str(w.message) for w in recwarn if str(w.message).startswith("ckavg")] == []


@pytest.fixture
def gate(monkeypatch):
    """While the file that this gives exists, no average gets past its start."""
    closed, script = Path("closed").absolute(), Path("gate.sh").absolute()
    script.write_text(
        f'#!/bin/sh\nwhile [ -e "{closed}" ]; do sleep 0.02; done\nexec "{CKAVG}" "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CKAVG_EXECUTABLE", str(script))
    yield closed
    closed.unlink(missing_ok=True)


def remember(step, weights):
    Path("seen").mkdir(exist_ok=True)
    torch.save(weights, f"seen/{step}")


def check_averages(steps, read, window=3, of=None):
    """Each of `steps` has one, and it is the mean of the window of `of` that ends there."""
    found = {int(p.stem.split("_")[-1]): p for p in Path("averages").glob("averaged*")}
    assert sorted(found) == list(steps)
    for step, path in found.items():
        inputs = [earlier for earlier in of or steps if earlier <= step][::-1][:window]
        assert_mean(read(path), [load(f"seen/{earlier}") for earlier in inputs])


def pins(parent):
    return sorted(path.name for path in Path(parent).glob("_ckavg/*/*"))


# Trainer.


def read_gpt2(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()


class Witness(transformers.TrainerCallback):
    def __init__(self, at=None):
        self.at = at or {}

    def on_save(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            remember(state.global_step, model.state_dict())
        self.at.get(state.global_step, lambda: None)()


def train(*callbacks, resume=None, save_total_limit=1, **more):
    arguments = arguments_for("run", save_total_limit=save_total_limit, **more)
    trainer = transformers.Trainer(
        tiny_gpt2(), arguments, train_dataset=DATA, callbacks=[*callbacks]
    )
    trainer.train(resume)
    return trainer


def test_trainer_with_rotation_and_a_resume():
    train(TrainerCallback("averages", 3), Witness(), steps=6)
    callback = TrainerCallback(save_dir="averages", window=3)
    train(callback, Witness(), resume=True)
    check_averages(range(2, 13, 2), read_gpt2)
    assert [average.step for average in callback.averages] == [8, 10, 12]
    assert pins("run") == ["epoch1-step10", "epoch1-step12", "epoch1-step8"]
    # The pins are no part of the run.
    result = command("run", "--last", 3, "--allow-fewer", "-o", "out", "--strict")
    assert [item["path"] for item in result["inputs"]] == ["run/checkpoint-12"]
    assert [item["code"] for item in result["diagnostics"]] == ["fewer-allowed"]


def test_trainer_is_not_held_up_and_loses_nothing_while_averaging_is_slow(gate):
    callback = TrainerCallback("averages", 3, max_checkpoints_kept=4, drop_optimizer=True)
    gate.touch()

    def open_the_gate():
        assert not Path("averages").exists() and os.listdir("run").count("checkpoint-2") == 0
        gate.unlink()

    train(callback, Witness({12: open_the_gate}))
    check_averages(range(6, 13, 2), read_gpt2, of=range(2, 13, 2))
    assert not list(Path("averages").glob("averaged*/optimizer.pt"))


@pytest.mark.parametrize("killed", ["before the pin", "before the averages"])
def test_trainer_makes_up_for_a_kill(gate, killed):
    def doomed():
        os.setsid()
        callback = TrainerCallback("averages", 3)
        gate.touch()
        witness = Witness({6: lambda: os.killpg(0, signal.SIGKILL)})
        train(*([witness, callback] if killed == "before the pin" else [callback, witness]))

    process = torch.multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not Path("averages").exists()
    gate.unlink()
    train(TrainerCallback("averages", 3), Witness(), resume=True)
    check_averages(range(2, 13, 2), read_gpt2)


def test_trainer_resumed_from_an_earlier_checkpoint():
    train(TrainerCallback("averages", 3), Witness(), steps=8, save_total_limit=None)
    with pytest.warns(UserWarning, match="training was resumed"):
        train(TrainerCallback("averages", 3), Witness(), resume="run/checkpoint-6")
    check_averages(range(2, 13, 2), read_gpt2)


def loss_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS, labels=TOKENS).loss.item()


def test_trainer_logs_the_gain_and_trains_as_it_would_without(capsys):
    plain = train().model.state_dict()
    shutil.rmtree("run")
    callback = TrainerCallback("averages", 3, score=loss_of, model=tiny_gpt2(), minimize=True)
    trainer = train(callback, Witness())
    assert_same(trainer.model.state_dict(), plain)
    logged = [entry for entry in trainer.state.log_history if "ckavg/gain" in entry]
    assert [entry["ckavg/step"] for entry in logged] == list(range(2, 13, 2))
    average = loss_of(type(trainer.model).from_pretrained("averages/averaged_checkpoint1_12"))
    last = loss_of(trainer.model)
    assert average != last
    expected = {"ckavg/score": average, "ckavg/baseline": last, "ckavg/gain": last - average}
    assert {name: logged[-1][name] for name in expected} == pytest.approx(expected)
    assert "at step 12 the average scores" in capsys.readouterr().err


def test_trainer_with_a_running_average_and_its_own_log():
    def first_bias(path):
        return load_file(f"{path}/model.safetensors")["transformer.ln_f.bias"][0]

    logged = []
    options = {"score": first_bias, "maximize": True, "log": logged.append}
    train(TrainerCallback("averages", running="mean", **options), Witness(), steps=6)
    biases = [load(f"seen/{step}")["transformer.ln_f.bias"][0].item() for step in (2, 4, 6)]
    assert logged[-1]["ckavg/gain"] == pytest.approx(sum(biases) / 3 - biases[-1], abs=1e-6)
    assert pins("run") == ["epoch0-step6"]


def test_a_failure_warns_and_is_made_good_and_only_strict_stops_training(gate):
    Path("averages").touch()

    def mend():
        callback._averager._wait()
        Path("averages").unlink()

    callback = TrainerCallback("averages", 3)
    with pytest.warns(UserWarning, match="there is no average for step 2"):
        train(callback, Witness({2: mend}), steps=6)
    check_averages([2, 4, 6], read_gpt2)

    shutil.rmtree("run")
    with pytest.warns(UserWarning, match="has no score: division by zero"):
        train(TrainerCallback("other", 3, score=lambda _: 1 / 0, maximize=True), steps=2)
    Path("file").touch()
    with pytest.raises(ckavg.CkavgError, match="file"):
        train(TrainerCallback("file", 3, strict=True), steps=2)


@pytest.mark.parametrize("callback", [TrainerCallback, LightningCallback])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--window"),
        ({"window": 0}, "--window"),
        ({"window": 2, "running": "mean"}, "cannot be combined"),
        ({"window": 2, "dtype": "float99"}, "float99"),
        ({"window": 2, "drop_optimiser": True}, "no option"),
        ({"window": 2, "score": len}, "maximize"),
        ({"window": 2, "prune_inputs": True}, "never deletes"),
        ({"window": 3, "best": 2}, "takes no best="),
        ({"window": 3, "since": 100}, "takes no since="),
        ({"window": 2, "keep": "best"}, "need score="),
        ({"window": 2, "keep": "worst"}, "'newest' or 'best'"),
        ({"window": 2, "load_best_at_end": True}, "need score="),
        ({"window": 2, "base": "absent"}, "absent"),
        ({"window": 2, "suffix": "ckpt"}, "--suffix"),
    ],
)
def test_a_mistake_shows_at_once(callback, options, message):
    with pytest.raises(ckavg.CkavgError, match=message):
        callback("averages", **options)
    assert os.listdir() == []


def test_trainer_resumed_from_another_runs_checkpoint_of_the_same_step():
    train(steps=4, rate=0.001)
    os.rename("run", "other")
    train(TrainerCallback("averages", 3), steps=4)
    callback = TrainerCallback("averages", 3)
    with pytest.warns(UserWarning, match="begun again|is kept as"):
        train(callback, Witness(), resume="other/checkpoint-4", steps=6)
    states = [load("seen/6"), read_gpt2("other/checkpoint-4")]
    assert_mean(read_gpt2(callback.averages[-1].result.output), states)


def test_trainer_resumed_into_a_new_folder():
    train(TrainerCallback("averages", 3), Witness(), steps=4)
    arguments = arguments_for("second", steps=8)
    callbacks = [TrainerCallback("averages", 3), Witness()]
    trainer = transformers.Trainer(tiny_gpt2(), arguments, train_dataset=DATA, callbacks=callbacks)
    trainer.train("run/checkpoint-4")
    check_averages(range(2, 9, 2), read_gpt2)


def test_the_spare_never_runs_the_model_in_training():
    def train_with_spare(wrap):
        model = tiny_gpt2()
        model.forward = wrap(model.forward)
        options = {"score": loss_of, "model": copy.deepcopy(model), "minimize": True}
        callback = TrainerCallback("averages", 2, **options)
        arguments = arguments_for("run", steps=4)
        transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[callback]).train()
        return callback.averages[-1]

    def logged(forward):
        return functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))

    with pytest.raises(ckavg.CkavgError, match="`forward` of model= still calls"):
        train_with_spare(logged)
    last = train_with_spare(torch.compiler.disable)
    fresh = transformers.AutoModelForCausalLM.from_pretrained(last.result.output)
    assert last.score == pytest.approx(loss_of(fresh), abs=1e-6)


def keeping_the_best(callback):
    """The best average is that of step 4, since the score is how far the step is from 4."""

    def score(path):
        return abs(int(re.findall(r"\d+", Path(path).stem)[-1]) - 4.1)

    options = {"keep": "best", "max_checkpoints_kept": 2, "load_best_at_end": True}
    return callback("averages", 3, score=score, minimize=True, **options)


def check_the_best(model, read):
    check_averages([4, 6], read, of=[2, 4, 6])
    assert_mean(model.state_dict(), [load("seen/4"), load("seen/2")])


def load_the_best_on_a_rank(rank):
    callback = keeping_the_best(TrainerCallback)
    check_the_best(train(callback, Witness(), steps=8, ddp_backend="gloo").model, read_gpt2)


def test_trainer_loads_the_best_average_on_every_rank():
    on_two_ranks(load_the_best_on_a_rank)


def train_on_a_rank(rank):
    callback = TrainerCallback("averages", 3)
    train(callback, Witness(), steps=6, ddp_backend="gloo")
    assert len(callback.averages) == (3 if rank == 0 else 0)


def test_trainer_on_two_ranks():
    on_two_ranks(train_on_a_rank)
    check_averages([2, 4, 6], read_gpt2)
    for average in Path("averages").glob("averaged*"):
        assert (average / "rng_state_1.pth").exists()


# Lightning.


class Steps(Regression):
    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            remember(self.global_step, self.state_dict())


class Regressor(Steps, lightning.LightningModule):
    pass


def read_regressor(path):
    return Regressor.load_from_checkpoint(path).state_dict()


def fit(*callbacks, epochs=5, resume=None, model=None, **more):
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=[*callbacks], enable_progress_bar=False, **more
    )
    trainer.fit(model or Regressor(), BATCHES, ckpt_path=resume)
    return trainer


def test_lightning_with_its_defaults_and_a_resume_into_a_new_version():
    first = fit(LightningCallback("averages", 3), epochs=3)
    check_averages([4, 8, 12], read_regressor)
    fit(LightningCallback("averages", 3), resume=first.checkpoint_callback.best_model_path)
    check_averages(range(4, 21, 4), read_regressor)
    assert pins("averages") == [f"epoch{n}-step{4 * n + 4}.ckpt" for n in (2, 3, 4)]
    assert chosen("lightning_logs/version_1", "--last", 1) == ["epoch=4-step=20.ckpt"]


@pytest.mark.parametrize(
    "saver",
    [
        {"save_last": True, "every_n_train_steps": 4},
        {"filename": "last"},
        {"filename": "resnet50", "enable_version_counter": False},
        {"save_last": "link", "save_weights_only": True},
    ],
    ids=str,
)
def test_lightning_overwriting_its_files_in_place(saver):
    class InPlace(lightning.pytorch.plugins.TorchCheckpointIO):
        """As Lightning's own is, when /tmp is another filesystem."""

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            torch.save(checkpoint, path)

    fit(ModelCheckpoint("run", **saver), LightningCallback("averages", 3), plugins=[InPlace()])
    check_averages(range(4, 21, 4), read_regressor)


def test_lightning_is_not_held_up_while_averaging_is_slow(gate):
    class Opener(lightning.Callback):
        def on_train_end(self, trainer, module):
            assert not list(Path("averages").glob("averaged*"))
            gate.unlink()

    callback = LightningCallback("averages", 3)
    gate.touch()
    fit(callback, Opener())
    check_averages(range(4, 21, 4), read_regressor)


def test_lightning_has_each_average_under_way_before_the_next_epoch():
    class Waiter(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if epoch := trainer.current_epoch:
                wait_until(Path(f"averages/averaged_checkpoint{epoch - 1}_{4 * epoch}.pt").exists)

    fit(LightningCallback("averages", 3), Waiter(), epochs=3)
    check_averages([4, 8, 12], read_regressor)


def test_lightning_logs_the_gain():
    def bias(model):
        return model.net.bias[0].item()

    logger = lightning.pytorch.loggers.CSVLogger("logs")
    fit(
        LightningCallback("averages", 2, score=bias, model=Regressor(), maximize=True),
        logger=logger,
    )
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        gains = {int(row["step"]): float(row["ckavg/gain"]) for row in csv.DictReader(file)}
    biases = {step: load(f"seen/{step}")["net.bias"][0].item() for step in range(4, 21, 4)}
    expected = {step: (biases.get(step - 4, own) - own) / 2 for step, own in biases.items()}
    assert gains == pytest.approx(expected, abs=1e-6) and gains[8] != 0


def test_lightning_under_its_other_name_with_two_callbacks():
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    callbacks = [LightningCallback("averages", 3), LightningCallback("pairs", 2)]
    pytorch_lightning.Trainer(max_epochs=4, callbacks=callbacks).fit(Other(), BATCHES)
    check_averages(range(4, 17, 4), read_regressor)
    shutil.rmtree("averages")
    os.rename("pairs", "averages")
    check_averages(range(4, 17, 4), read_regressor, window=2)


def test_lightning_saving_to_another_filesystem():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        os.symlink(elsewhere, "averages")
        fit(ModelCheckpoint("run"), LightningCallback("averages", 3))
        check_averages(range(4, 21, 4), read_regressor)
    assert len(pins("run")) == 3


def test_lightning_on_two_ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    callback = copy.deepcopy(LightningCallback("averages", 3, strict=True))
    fit(callback, accelerator="cpu", devices=2, strategy="ddp_fork")
    check_averages(range(2, 11, 2), read_regressor)


def test_lightning_loads_the_best_average():
    saver = ModelCheckpoint("run", every_n_train_steps=2)
    trainer = fit(keeping_the_best(LightningCallback), saver, epochs=2)
    check_the_best(trainer.model, read_regressor)


def test_lightning_names_the_averages_as_asked():
    callback = LightningCallback("averages", 3, suffix=".ckpt")
    fit(callback, epochs=2)
    assert callback.averages[-1].result.output.endswith("averaged_checkpoint1_8.ckpt")
    check_averages([4, 8], read_regressor)


def test_lightning_resumed_from_a_branch_that_was_given_up():
    def saver(name, every):
        return ModelCheckpoint("run", name, every_n_train_steps=every, save_top_k=-1)

    fit(LightningCallback("averages", 3), saver("a{step}", 4), epochs=4)
    callback = LightningCallback("averages", 3)
    with pytest.warns(UserWarning, match="training was resumed"):
        fit(callback, saver("b{step}", 20), resume="run/astep=8.ckpt")
    assert [item.step for item in callback.averages[-1].result.inputs] == [20, 8, 4]

    callback = LightningCallback("averages", 3)
    with pytest.warns(UserWarning, match="begun again"):
        fit(callback, saver("c{step}", 24), resume="run/astep=16.ckpt", epochs=6)
    assert [item.step for item in callback.averages[-1].result.inputs] == [24, 16]


@pytest.mark.parametrize("saver", [{"save_last": True}, {"filename": "last"}], ids=str)
def test_lightning_saving_asynchronously(saver):
    class Slow(lightning.pytorch.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_bytes(b"")
            time.sleep(0.1)
            torch.save(checkpoint, path)

    saving = lightning.pytorch.plugins.AsyncCheckpointIO(Slow())
    fit(ModelCheckpoint("run", **saver), LightningCallback("averages", 3), plugins=[saving])
    check_averages(range(4, 21, 4), read_regressor)


def test_lightning_saving_to_a_bucket_and_resuming_from_it(tmp_path, monkeypatch):
    import s3fs

    with loopback.minio(tmp_path, Path(sys.prefix).parent / "dev") as endpoint:
        for name, value in loopback.environment(endpoint).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("runs")
        for epochs, resume in (3, None), (5, "s3://runs/a/last.ckpt"):
            callback = LightningCallback("s3://runs/averages", 3)
            fit(
                callback,
                ModelCheckpoint("s3://runs/a", save_last=True),
                epochs=epochs,
                resume=resume,
            )
        s3fs.S3FileSystem().get("runs/averages", "averages", recursive=True)
    check_averages(range(4, 21, 4), read_regressor)


def test_what_lightnings_callback_cannot_do_is_said():
    model = Regressor()
    with pytest.raises(ckavg.CkavgError, match="give a copy"):
        fit(LightningCallback("a", 2, score=len, model=model, minimize=True), model=model)
    with pytest.warns(UserWarning, match="no checkpoint was saved"):
        fit(LightningCallback("a", 2), enable_checkpointing=False, epochs=1)
