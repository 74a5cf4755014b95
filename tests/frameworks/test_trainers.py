"""Runs made by the real Trainer, PEFT, Lightning, timm and diffusers, and loaded by them."""

import argparse
import sys
from pathlib import Path

import lightning
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file

from checkpoints import assert_mean, load
from command import chosen, ckavg

TOKENS = torch.arange(64 * 8).view(64, 8) % 29
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def train(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=12,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        learning_rate=0.02,
        use_cpu=True,
        report_to=[],
        label_names=["labels"],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8])
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return train(tiny_gpt2(), tmp_path_factory.mktemp("run"))


def test_trainer(trainer):
    run = Path(trainer.args.output_dir)
    assert ckavg(run, "--last", 3, "-o", "avg")["warnings"] == []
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
    (warning,) = ckavg("run", "--last", 2, "-o", "avg")["warnings"]
    assert "not the mean of their products" in warning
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
    assert ckavg("run", "--best", 2, "-o", "avg.pth.tar")["other_keys"] == ["state_dict_ema"]
    ckavg("run", "--best", 2, "-o", "avg.safetensors", "--key", "state_dict_ema")
    for path, key in [("avg.pth.tar", "state_dict"), ("avg.safetensors", "state_dict_ema")]:
        timm.models.load_checkpoint(model, path, use_ema=False)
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
