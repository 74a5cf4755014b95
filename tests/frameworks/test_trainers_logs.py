"""Runs of the real Lightning, Trainer and Stable-Baselines3, ranked from their own logs."""

import os
import time
from pathlib import Path

import lightning
import pytest
import stable_baselines3
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from stable_baselines3.common.callbacks import CheckpointCallback
from tensorboardX import SummaryWriter

from checkpoints import assert_mean, load
from command import ckavg, codes
from manual import follow
from tiny_models import BATCHES, DATA, Regressor, arguments_for, tiny_gpt2


class Scored(Regressor):
    """Each validation has a loss of its own, which the checkpoint after it stores for the test."""

    def __init__(self, seed=0):
        super().__init__()
        self.losses = iter(torch.rand(100, generator=torch.Generator().manual_seed(seed)).tolist())

    def on_validation_start(self):
        self.loss = next(self.losses)

    def validation_step(self, batch):
        self.log("val_loss", self.loss)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["truth"] = str([self.loss])


class TwoOptimizers(Scored):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1) for weight in self.parameters()]


def fit(model, logger, epochs, folder=None, resume=None, **options):
    saver = ModelCheckpoint(
        folder, save_top_k=-1, save_on_train_epoch_end=False, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=logger,
        callbacks=[saver],
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, BATCHES, [next(iter(BATCHES))], ckpt_path=resume)


def assert_ranked_by_truth(files, *inputs):
    truths = {os.path.abspath(file): float(load(file)["truth"][1:-1]) for file in files}
    result = ckavg(*inputs, "--best", len(truths), "-o", "out.ckpt", "--strict")
    found = {os.path.abspath(score["path"]): score["value"] for score in result["scores"]}
    assert found == pytest.approx(truths) and list(found) == sorted(truths, key=truths.get)


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Scored, {}),
        (Scored, {"val_check_interval": 1}),
        (Scored, {"val_check_interval": 2}),
        (Scored, {"accumulate_grad_batches": 2}),
        (Scored, {"accumulate_grad_batches": 2, "val_check_interval": 3}),
        (TwoOptimizers, {}),
    ],
)
def test_lightning(logger, model, options):
    fit(model(), logger("."), 3, **options)
    assert_ranked_by_truth(Path("lightning_logs").rglob("*.ckpt"), ".")


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_lightning_resumed_into_a_new_version(logger):
    fit(Scored(), logger("."), 3)
    fit(
        Scored(1),
        logger("."),
        5,
        resume="lightning_logs/version_0/checkpoints/epoch=2-step=12.ckpt",
    )
    assert_ranked_by_truth(Path("lightning_logs").rglob("*.ckpt"), "lightning_logs")
    newest = ckavg("lightning_logs", "--last", 3, "-o", "out.ckpt", "--strict")["inputs"]
    assert [item["step"] for item in newest] == [20, 16, 12]

    # Both copies of a step survive a resume from further back, and each has its own folder's score.
    fit(
        Scored(2), logger("."), 3, resume="lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"
    )
    files = sorted(Path("lightning_logs").rglob("*.ckpt"))
    assert_ranked_by_truth(files, *files)


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_lightning_resumed_into_the_same_folder(logger):
    fit(Scored(), logger("run"), 4, "run/saved")
    fit(Scored(1), logger("run"), 5, "run/saved", resume="run/saved/epoch=1-step=8.ckpt")
    assert_ranked_by_truth(Path("run/saved").iterdir(), "run")


def test_lightning_resumed_into_the_same_version_loses_the_earlier_scores():
    fit(Scored(), CSVLogger(".", version=0), 2)
    resume = "lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt"
    fit(Scored(1), CSVLogger(".", version=0), 4, resume=resume)
    result = ckavg("lightning_logs/version_0", "--best", 2, "-o", "out.ckpt")
    assert codes(result) == ["no-score"] and "epoch=0-step=4.ckpt" in result["warnings"][0]


def test_trainer_resumed_with_other_data():
    def train(steps, data, resume=None):
        more = {"eval_steps": 2, "eval_strategy": "steps", "report_to": ["tensorboard"]}
        arguments = arguments_for("run", steps, **more)
        trainer = transformers.Trainer(
            tiny_gpt2(), arguments, train_dataset=DATA, eval_dataset=data
        )
        trainer.train(resume)
        return {e["step"]: e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e}

    first = train(8, DATA[:8])
    time.sleep(1)  # An event file is named after its second, and replaces one of the same name.
    losses = train(10, DATA[8:11], "run/checkpoint-4")
    assert first[6] != losses[6]
    result = ckavg(
        "run", "--best", 5, "--metrics-from", "run/runs", "--metric", "loss", "-o", "out"
    )
    found = {int(score["path"].split("-")[-1]): score["value"] for score in result["scores"]}
    assert found == pytest.approx(losses) and "'eval/loss'" in result["scores"][0]["source"]


def test_one_tag_in_several_folders_and_a_purged_step():
    for epoch in range(1, 5):
        Path("run").mkdir(exist_ok=True)
        torch.save({"w": torch.full((2,), float(epoch))}, f"run/epoch_{epoch}.pt")
    with SummaryWriter("run/tb") as writer:
        for epoch, loss in enumerate([0.4, 0.1, 0.3, 0.2], 1):
            writer.add_scalars("loss", {"train": 1 - loss, "val": loss}, epoch)
            writer.add_scalar("accuracy", 1 - loss, epoch)
            writer.add_text("note", "not a number", epoch)
    result = ckavg("run", "--best", 2, "--metric", "val_loss", "-o", "out.pt", "--strict")
    assert [item["step"] for item in result["inputs"]] == [2, 4]

    with SummaryWriter("run/tb", purge_step=3, filename_suffix=".2") as writer:
        writer.add_scalar("accuracy", 0.95, 3)
    result = ckavg("run", "--best", 2, "--metric", "accuracy", "-o", "out.pt")
    assert [item["step"] for item in result["inputs"]] == [3, 2] and codes(result) == ["no-score"]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (stable_baselines3.PPO, {"n_steps": 16, "batch_size": 16, "n_epochs": 1}),
        (
            stable_baselines3.SAC,
            {"learning_starts": 8, "batch_size": 4, "buffer_size": 99, "train_freq": 8},
        ),
    ],
)
def test_stable_baselines3(algorithm, options):
    agent = algorithm(
        "MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs={"net_arch": [16]}, **options
    )
    agent.learn(64, CheckpointCallback(16, "run"))
    agent.save("run/final")
    result = ckavg("run", "--last", 3, "-o", "average.zip")
    assert set(codes(result)) <= {"same-step"}
    policies = [algorithm.load(item["path"]).policy.state_dict() for item in result["inputs"]]
    loaded = algorithm.load("average.zip", env=agent.get_env())
    assert_mean(loaded.policy.state_dict(), policies)
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 80


def test_the_recipe_for_stable_baselines3():
    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, n_steps=16, batch_size=16)
    agent.learn(64, CheckpointCallback(16, "sb3/run"))
    names = {"stable_baselines3": stable_baselines3}
    loaded = follow("docs/frameworks.md", "Stable-Baselines3", **names)["agent"]
    saved = [stable_baselines3.PPO.load(f"sb3/run/rl_model_{n}_steps") for n in (64, 48, 32)]
    assert_mean(loaded.policy.state_dict(), [one.policy.state_dict() for one in saved])
