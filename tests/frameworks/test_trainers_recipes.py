"""The manual's examples for Hugging Face's libraries, Lightning and timm, with the real ones."""

import argparse
import copy
import os
import sys
from pathlib import Path

import diffusers
import huggingface_hub
import lightning
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from checkpoints import assert_mean, load
from ckavg.callbacks import TrainerCallback
from command import ckavg
from manual import follow, write_script
from tiny_models import BATCHES, DATA, TOKENS, Regressor, arguments_for, tiny_gpt2


def train(model, folder, **more):
    arguments = arguments_for(folder, **more)
    transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8]).train()


def weights_at(run, steps, kind=transformers.AutoModelForCausalLM):
    return [kind.from_pretrained(f"{run}/checkpoint-{step}").state_dict() for step in steps]


def test_trainer():
    train(tiny_gpt2(), "runs/bert")
    model = follow("docs/start.md", "A Trainer run", transformers=transformers)["model"]
    assert_mean(model.state_dict(), weights_at("runs/bert", range(12, 2, -2), type(model)))


def test_peft_and_exact_lora():
    def adapter(seed):
        base = tiny_gpt2()
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True))

    def merged(path):
        return peft.PeftModel.from_pretrained(tiny_gpt2(), path).merge_and_unload().state_dict()

    for seed, folder in enumerate(["runs/lora", "seed1", "seed2"]):
        train(adapter(seed), folder, eval_strategy="steps", eval_steps=2, label_names=["labels"])
    model = follow("docs/start.md", "A LoRA run", peft=peft, base=tiny_gpt2())["model"]
    inputs = [f"runs/lora/checkpoint-{step}/adapter_model.safetensors" for step in (12, 10, 8)]
    assert_mean(peft.get_peft_model_state_dict(model), [load_file(path) for path in inputs])

    follow("docs/methods.md", "LoRA")
    one, two = (merged(f"seed{seed}/checkpoint-12") for seed in (1, 2))
    assert_close(merged("exact"), {name: (one[name] + two[name]) / 2 for name in one})


def test_diffusers():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
    states = []
    for folder in ("pipeline-a", "pipeline-b"):
        unet.conv_in.weight.data += 0.01
        states.append(copy.deepcopy(unet.state_dict()))
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    pipeline = follow("docs/frameworks.md", "diffusers", diffusers=diffusers)["pipeline"]
    assert_mean(pipeline.unet.state_dict(), states)


def fit_and_keep_all(**more):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1)
    lightning.Trainer(max_epochs=8, callbacks=[saver], **more).fit(Regressor(), BATCHES)
    return [load(path)["state_dict"] for path in sorted(Path(saver.dirpath).iterdir())][::-1]


def test_lightning():
    states = fit_and_keep_all()
    model = follow("docs/start.md", "A Lightning run", MyModule=Regressor)["model"]
    assert_mean(model.state_dict(), states[:5])


def test_timm():
    model = timm.create_model("test_resnet")
    args = argparse.Namespace(model="test_resnet", eval_metric="top1")
    os.makedirs(run := "output/train/run")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saver = timm.utils.CheckpointSaver(model, optimizer, args, checkpoint_dir=run)
    for epoch, top1 in enumerate([50, 40, 30, 20, 10, 0]):
        model(torch.randn(2, 3, 32, 32)).square().mean().backward()
        optimizer.step()
        saver.save_checkpoint(epoch, top1)
    found = follow("docs/frameworks.md", "timm", timm=timm, name="test_resnet")["model"]
    inputs = [load(f"{run}/checkpoint-{epoch}.pth.tar")["state_dict"] for epoch in range(5)]
    assert_mean(found.state_dict(), inputs)


def test_wise_ft():
    """It leaves this machine, but only to read a public model."""
    name, files = "sentence-transformers/all-MiniLM-L6-v2", ["config.json", "model.safetensors"]
    huggingface_hub.snapshot_download(name, local_dir="base", allow_patterns=files)
    load_model = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load_model("base")
    start = model.bert.pooler.dense.bias[0].item()
    model.bert.pooler.dense.bias.data += 0.01
    model.save_pretrained("tuned")
    program = (
        "import sys, safetensors; file = safetensors.safe_open(sys.argv[1] + '/model.safetensors', "
        f"'np'); print(-abs(file.get_tensor('bert.pooler.dense.bias')[0] - {start + 0.0025}))"
    )
    write_script("score.sh", f'exec "{sys.executable}" -c "{program}" "$1"')
    follow("docs/methods.md", "WiSE-FT: a base with its fine-tune")
    for folder, share in ("wise", 0.7), ("best-mix", 0.25):
        found = load_model(folder).bert.pooler.dense.bias[0].item()
        assert found == pytest.approx(start + 0.01 * share, abs=1e-6)


def test_the_callback_for_trainer():
    names = {"transformers": transformers, "arguments": arguments_for("run"), "data": DATA}
    averaged = follow("docs/callbacks.md", "Trainer", model=tiny_gpt2(), **names)["averaged"]
    assert_mean(averaged.state_dict(), weights_at("run", range(12, 2, -2)))


def test_the_callback_in_the_readme():
    trainer = transformers.Trainer(tiny_gpt2(), arguments_for("run"), train_dataset=DATA)
    follow("README.md", "During training", trainer=trainer)
    trainer.train()
    averaged = type(trainer.model).from_pretrained("averages/averaged_checkpoint1_12")
    assert_mean(averaged.state_dict(), weights_at("run", range(12, 2, -2)))


def test_the_callback_that_scores():
    model = tiny_gpt2()
    trainer = transformers.Trainer(model, arguments_for("run"), train_dataset=DATA)
    names = {"torch": torch, "copy": copy, "TrainerCallback": TrainerCallback, "model": model}
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    names = follow(
        "docs/callbacks.md", "Scoring the average", trainer=trainer, batch=batch, **names
    )
    assert names["averaging"].averages[-1].baseline == pytest.approx(names["held_out_loss"](model))


def test_the_callback_for_lightning():
    states = fit_and_keep_all(default_root_dir="reference")
    names = {"lightning": lightning, "model": Regressor(), "loader": BATCHES}
    averaged = follow("docs/callbacks.md", "Lightning", **names)["averaged"]
    assert_mean(averaged.state_dict(), states[:5])


@pytest.mark.parametrize(("options", "scheduled_steps"), [([], 14), (["--drop-optimizer"], 2)])
def test_what_trainer_resumes_with(options, scheduled_steps):
    train(tiny_gpt2(), "run")
    ckavg("run", "--last", 3, "-o", "average", *options)
    trainer = transformers.Trainer(tiny_gpt2(), arguments_for("on", 14), train_dataset=DATA)
    trainer.train(resume_from_checkpoint="average")
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (14, scheduled_steps)


def test_what_lightning_resumes_with():
    fit_and_keep_all()
    ckavg("lightning_logs", "--last", 3, "-o", "whole.ckpt")
    ckavg("lightning_logs", "--last", 3, "-o", "small.ckpt", "--drop-optimizer")
    trainer = lightning.Trainer(max_epochs=9)
    trainer.fit(Regressor(), BATCHES, ckpt_path="whole.ckpt")
    assert next(iter(trainer.optimizers[0].state.values()))["step"] == 36
    with pytest.raises(KeyError, match="only the model"):
        lightning.Trainer(max_epochs=9).fit(Regressor(), BATCHES, ckpt_path="small.ckpt")
