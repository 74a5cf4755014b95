"""Runs made by the real Trainer, PEFT, Lightning, timm and diffusers, and loaded by them."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file

from checkpoints import assert_mean, load
from command import CKAVG, chosen, ckavg, codes, wait_until
from tiny_models import DATA, TOKENS, arguments_for, tiny_gpt2


def test_a_published_model_straight_from_the_hub_with_its_fine_tune(monkeypatch):
    """It leaves this machine, but only to read a public model."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    base = transformers.AutoModel.from_pretrained(name, cache_dir="cache").state_dict()
    tuned = transformers.AutoModel.from_pretrained(name, cache_dir="cache")
    optimizer = torch.optim.Adam(tuned.parameters(), 1e-4)
    tuned(TOKENS).pooler_output.square().sum().backward()
    optimizer.step()
    tuned.save_pretrained("tuned")

    monkeypatch.setenv("HF_HUB_CACHE", "empty")
    # The published file also holds a buffer that today's model no longer saves.
    result = ckavg("tuned", f"hf://{name}", "-o", "out", "--exclude", "position_ids")
    assert 0 < result["inputs"][1]["distance"] < 0.1 and not Path("empty").exists()
    loaded = transformers.AutoModel.from_pretrained("out").state_dict()
    assert_mean(loaded, [tuned.state_dict(), base])


def train(model, folder, steps=12, rate=0.02, compute_metrics=None, callbacks=None, **more):
    evaluation = {"eval_steps": 2, "eval_strategy": "steps", "label_names": ["labels"]}
    arguments = arguments_for(folder, steps, rate, **evaluation, **more)
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:8],
        compute_metrics=compute_metrics,
        callbacks=callbacks,
    )
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return train(tiny_gpt2(), tmp_path_factory.mktemp("run"))


def test_trainer(trainer):
    run = Path(trainer.args.output_dir)
    assert codes(ckavg(run, "-o", "final")) == ["run-as-input"]
    result = ckavg(run, "--last", 3, "-o", "avg")
    assert (result["framework"], result["diagnostics"]) == ("trainer", [])
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load_model("avg", output_loading_info=True)
    assert not any(report.values())
    assert_mean(
        model.state_dict(), [load_model(run / f"checkpoint-{n}").state_dict() for n in (12, 10, 8)]
    )

    losses = {e["step"]: e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e}
    assert chosen(run, "--best", 2) == [
        f"checkpoint-{n}" for n in sorted(losses, key=losses.get)[:2]
    ]

    ckavg(run, "--last", 3, "-o", "avg", "--dtype", "bfloat16", "--drop-optimizer")
    assert (
        load_model("avg").config.dtype == torch.bfloat16 and not Path("avg/optimizer.pt").exists()
    )


def test_watch_beside_a_trainer_that_keeps_only_the_window():
    class Pace(transformers.TrainerCallback):
        """Stands for the minutes between a real run's saves."""

        def on_save(self, args, state, control, **_):
            saved.append(load_file(f"run/checkpoint-{state.global_step}/model.safetensors"))
            saved[-1] = {name: tensor.clone() for name, tensor in saved[-1].items()}
            wait_until(Path(f"averages/averaged_checkpoint0_{state.global_step}").exists)

    saved = []
    command = [CKAVG, "watch", "run", "--save-dir", "averages", "--window", "3", "--poll", "0.05"]
    with subprocess.Popen([*command, "--strict"]) as watch:
        try:
            train(tiny_gpt2(), "run", save_total_limit=3, callbacks=[Pace()])
            assert watch.poll() is None
        finally:
            watch.terminate()
    assert len(list(Path("run").glob("checkpoint-*"))) == 3
    for count in range(1, 7):
        average = f"averages/averaged_checkpoint0_{2 * count}"
        assert_mean(load_file(f"{average}/model.safetensors"), saved[:count][::-1][:3])
        assert (
            json.loads(Path(average, "trainer_state.json").read_text())["global_step"] == 2 * count
        )
    _, report = transformers.AutoModelForCausalLM.from_pretrained(average, output_loading_info=True)
    assert not any(report.values())


def test_shards_cut_differently():
    models = [
        tiny_gpt2(),
        tiny_gpt2().apply(lambda m: [p.data.add_(1) for p in m.parameters(False)]),
    ]
    for model, size in zip(models, ("3KB", "5KB")):
        model.save_pretrained(size, max_shard_size=size)
    ckavg("3KB", "5KB", "-o", "avg")
    assert_mean(
        type(models[0]).from_pretrained("avg").state_dict(), [m.state_dict() for m in models]
    )


def test_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    train(peft.get_peft_model(tiny_gpt2(), config), "run")
    (note,) = ckavg("run", "--last", 2, "-o", "avg")["diagnostics"]
    assert note["code"] == "lora-error"
    found = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(tiny_gpt2(), "avg"))
    assert_mean(
        found, [load_file(f"run/checkpoint-{n}/adapter_model.safetensors") for n in (12, 10)]
    )


SCORER = """
import sys, torch, transformers
tokens = torch.arange(64).view(8, 8) % 29
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model(tokens, labels=tokens).loss.item())
"""


def test_search_reproduces_its_score(trainer):
    scorer = [sys.executable, "-c", SCORER, "{}"]
    result = ckavg(
        "search",
        trainer.args.output_dir,
        "-o",
        "best",
        "--minimize",
        "--max-evals",
        2,
        "--",
        *scorer,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("best")
    assert model(TOKENS[:8], labels=TOKENS[:8]).loss.item() == result["score"] <= result["baseline"]


class Regressor(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("zeta", [0.1, 0.9, 0.3, 0.7][self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.parametrize("filename", [None, "{epoch:02d}-{zeta:.2f}"])
def test_lightning(filename):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        filename=filename, monitor="zeta", mode="max", save_top_k=-1, save_last=True
    )
    batches = torch.utils.data.DataLoader(TOKENS.float(), 16)
    lightning.Trainer(max_epochs=4, callbacks=[saver], enable_progress_bar=False).fit(
        Regressor(4), batches, batches
    )

    result = ckavg(".", "--last", 3, "-o", "out/avg.ckpt", "--drop-optimizer")
    assert [item["step"] for item in result["inputs"]] == [16, 12, 8]
    assert result["framework"] == "lightning"
    assert [item["code"] for item in result["diagnostics"]] == ["batch-norm"]
    found = Regressor.load_from_checkpoint("out/avg.ckpt").state_dict()
    assert_mean(found, [load(item["path"])["state_dict"] for item in result["inputs"]])
    assert "optimizer_states" not in load("out/avg.ckpt")
    assert [item["step"] for item in ckavg("lightning_logs", "--best", 2, "-o", "x")["inputs"]] == [
        8,
        16,
    ]


def test_timm():
    model = timm.create_model("test_resnet")
    ema = timm.utils.ModelEmaV3(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    Path("run").mkdir()
    args = argparse.Namespace(model="test_resnet", eval_metric="top1")
    saver = timm.utils.CheckpointSaver(model, optimizer, args, ema, checkpoint_dir="run")
    for epoch, top1 in enumerate([9.5, 71.0, 10.5, 30.0]):
        model(torch.randn(2, 3, 32, 32)).square().mean().backward()
        optimizer.step()
        ema.update(model)
        saver.save_checkpoint(epoch, top1)

    assert chosen("run", "--last", 2) == ["checkpoint-3.pth.tar", "checkpoint-2.pth.tar"]
    (note,) = ckavg("run", "--last", 2, "-o", "avg.pth.tar")["diagnostics"]
    assert note["code"] == "batch-norm"
    result = ckavg("run", "--best", 2, "-o", "avg.pth.tar", "--strict")
    assert (result["framework"], result["keys"]) == ("timm", ["state_dict", "state_dict_ema"])
    ckavg("run", "--best", 2, "-o", "avg.safetensors", "--key", "state_dict_ema", "--strict")
    for path, use_ema, key in [
        ("avg.pth.tar", False, "state_dict"),
        ("avg.pth.tar", True, "state_dict_ema"),
        ("avg.safetensors", False, "state_dict_ema"),
    ]:
        timm.models.load_checkpoint(model, path, use_ema=use_ema)
        assert_mean(model.state_dict(), [load(f"run/checkpoint-{n}.pth.tar")[key] for n in (1, 3)])


def test_a_diffusers_pipeline():
    import diffusers

    def pipeline():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    pipelines = [pipeline(), pipeline()]
    pipelines[0].save_pretrained("a")
    pipelines[1].save_pretrained("b", safe_serialization=False)
    ckavg("a", "b", "-o", "avg")
    found = diffusers.DDPMPipeline.from_pretrained("avg").unet.state_dict()
    assert_mean(found, [p.unet.state_dict() for p in pipelines])


def test_lightnings_last_does_not_borrow_the_score_of_the_best():
    callbacks = lightning.pytorch.callbacks
    savers = [
        callbacks.ModelCheckpoint("run", monitor="zeta", mode="max"),
        callbacks.ModelCheckpoint("run", "last"),
    ]
    batches = torch.utils.data.DataLoader(TOKENS.float(), 16)
    lightning.Trainer(max_epochs=3, callbacks=savers).fit(Regressor(4), batches, batches)
    assert chosen("run", "--last", 1) == ["last.ckpt"]
    assert chosen("run", "--best", 2, "--allow-fewer") == ["epoch=1-step=8.ckpt"]


def test_trainer_ranks_by_its_own_metric_when_another_has_the_same_value():
    scores = iter([(0.8, 0.4), (0.9, 0.6), (0.92, 0.8)])

    def metrics(_):
        return dict(zip(("accuracy", "f1"), next(scores)))

    train(tiny_gpt2(), "run", 6, compute_metrics=metrics, metric_for_best_model="f1")
    assert chosen("run", "--best", 2) == ["checkpoint-6", "checkpoint-4"]
    for path in Path("run").rglob("training_args.bin"):
        path.unlink()
    assert chosen("run", "--best", 2) == ["checkpoint-6", "checkpoint-4"]


def test_trainer_run_again_from_the_same_weights_in_the_same_folder():
    train(tiny_gpt2(), "run", 6)
    train(tiny_gpt2(), "run", 4, rate=0.001)
    for count in (1, 2):
        assert codes(ckavg("run", "--last", count, "-o", "avg")) == ["two-trainings"]
    assert codes(ckavg("run", "--last", 2, "--until", 4, "-o", "avg")) == []


def test_trainer_resumed_for_longer_is_one_training():
    train(tiny_gpt2(), "run", 4)
    trainer = train(tiny_gpt2(), "unused", 1)
    trainer.args.output_dir, trainer.args.max_steps = "run", 8
    trainer.train(resume_from_checkpoint=True)
    result = ckavg("run", "--last", 4, "-o", "avg")
    assert ([item["step"] for item in result["inputs"]], codes(result)) == ([8, 6, 4, 2], [])


@pytest.mark.parametrize("kept", [[], ["training_args.bin", "optimizer.pt"]])
def test_trainer_killed_while_saving(kept):
    train(tiny_gpt2(), "run", 6)
    for name in set(os.listdir("run/checkpoint-6")) - {"model.safetensors", "config.json", *kept}:
        Path("run/checkpoint-6", name).unlink()
    assert codes(ckavg("run", "--last", 2, "-o", "avg")) == ["unfinished-save"]
    assert codes(ckavg("run", "--last", 2, "--until", 4, "-o", "avg")) == []


def test_accelerates_further_models():
    accelerator = accelerate.Accelerator(cpu=True)
    models = accelerator.prepare(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    accelerator.prepare(torch.optim.SGD(models[0].parameters(), lr=0.1))
    for step in (100, 200):
        for model in models:
            torch.nn.init.constant_(model.weight, step)
        accelerator.save_state(f"run/step_{step}")
    result = ckavg("run", "--last", 2, "-o", "avg")
    assert (result["framework"], result["diagnostics"]) == ("accelerate", [])
    accelerator.load_state("avg")
    assert all(model.weight.eq(150).all() for model in models)


@pytest.mark.parametrize("variants", [["fp16"], [None, "fp16"]])
@pytest.mark.parametrize("shard_size", ["3KB", "1GB"])
def test_every_variant_of_the_donor_loads(variants, shard_size):
    models = [tiny_gpt2().half(), tiny_gpt2().half()]
    models[1].apply(lambda m: [p.data.mul_(1.5) for p in m.parameters(False)])
    for name, model in zip("ab", models):
        for variant in variants:
            model.save_pretrained(name, variant=variant, max_shard_size=shard_size)
    assert codes(ckavg("a", "b", "-o", "avg")) == []
    for variant in variants:
        found = type(models[0]).from_pretrained("avg", variant=variant, dtype=torch.half)
        assert_mean(found.state_dict(), [m.state_dict() for m in models])


def test_a_head_that_only_the_donor_ties():
    tied = tiny_gpt2()
    untied = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**{**tied.config.to_dict(), "tie_word_embeddings": False})
    )
    untied.transformer.load_state_dict(tied.transformer.state_dict())
    for name, model in ("tied", tied), ("untied", untied):
        model.config.save_pretrained(name)
        torch.save(model.state_dict(), f"{name}/pytorch_model.bin")
    assert set(codes(ckavg("tied", "untied", "-o", "avg"))) >= {"tied-head"}
    found = transformers.AutoModelForCausalLM.from_pretrained("avg")
    assert_mean(found.state_dict(), [tied.state_dict(), untied.state_dict()])


class TwoMetrics(Regressor):
    def validation_step(self, batch):
        self.log_dict({"val/loss": 0.1 * (1 + self.current_epoch), "acc": self.current_epoch / 10})


def fit(*savers, seed=0, epochs=4):
    torch.manual_seed(seed)
    batches = torch.utils.data.DataLoader(TOKENS.float(), 16)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=list(savers), logger=False)
    trainer.fit(TwoMetrics(32), batches, batches)


def steps_of(*args):
    result = ckavg(*args, "-o", "avg.ckpt")
    assert result["warnings"] == []
    return [item["step"] for item in result["inputs"]]


def test_lightning_with_several_callbacks():
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    fit(
        saver("by_loss", "{epoch}-{val/loss:.2f}", "val/loss", save_top_k=3, save_last=True),
        saver("by_acc", "{epoch}-{acc:.2f}", "acc", mode="max", save_top_k=3),
        saver("by_acc", "every-{epoch}", save_top_k=-1),
    )
    assert steps_of("by_loss", "--best", 2) == [4, 8]
    assert steps_of(*Path("by_loss").glob("*/*.ckpt"), "--last", 2) == [12, 8]
    assert steps_of("by_acc", "--best", 2) == [16, 12]
    assert steps_of("by_acc", "--last", 4) == [16, 12, 8, 4]


def test_lightning_with_two_trainings_in_one_folder():
    for seed, epochs in (1, 4), (2, 3):
        template = f"{{epoch}}-{{acc:.{seed}f}}"
        fit(
            lightning.pytorch.callbacks.ModelCheckpoint("run", template, save_top_k=-1),
            seed=seed,
            epochs=epochs,
        )
    assert "same-step" in codes(ckavg("run", "--last", 3, "-o", "avg.ckpt"))
