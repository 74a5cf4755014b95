"""Trainers for vision, speech and language write a run themselves, and load its average."""

import json
import runpy
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import assert_mean, assert_same, load
from command import run
from real_runs import assert_loaded, average, check, check_best

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_composer():
    from composer import Trainer
    from composer.algorithms import EMA
    from composer.models import ComposerClassifier
    from composer.optim import DecoupledAdamW

    def new_trainer(**options):
        nn = torch.nn
        model = ComposerClassifier(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), num_classes=3)
        data = torch.utils.data.TensorDataset(torch.randn(20, 6), torch.randint(3, (20,)))
        return Trainer(
            model=model,
            train_dataloader=torch.utils.data.DataLoader(data, batch_size=4),
            optimizers=DecoupledAdamW(model.parameters(), lr=0.01),
            algorithms=EMA(half_life="4ba", update_interval="1ba"),
            max_duration="12ba",
            **options,
        )

    new_trainer(save_folder="run", save_interval="3ba").fit()
    inputs = [f"run/{time}-rank0.pt" for time in ("ep2-ba12", "ep1-ba9", "ep1-ba6")]
    average(inputs)
    ema = "state/algorithms/0/1/ema_model/named_"
    check(inputs, ["state/model/", f"{ema}parameters_dict/", f"{ema}buffers_dict/"])
    state = new_trainer(load_path="out").state
    assert state.timestamp.batch == 12
    assert_same(state.model.state_dict(), load("out")["state"]["model"])


def test_diffwave(monkeypatch):
    # It is imported to read sound files, of which there are none, and PyPI's build needs CUDA.
    monkeypatch.setitem(sys.modules, "torchaudio", Mock())
    from diffwave.learner import DiffWaveLearner
    from diffwave.model import DiffWave
    from diffwave.params import AttrDict, params

    def new_learner(folder):
        small = AttrDict(params, residual_layers=2, residual_channels=4)
        model = DiffWave(small)
        batch = {"audio": torch.rand(2, 512), "spectrogram": torch.rand(2, 80, 2)}
        optimizer = torch.optim.Adam(model.parameters())
        return DiffWaveLearner(folder, model, [batch] * 4, optimizer, small)

    new_learner("run").train(max_steps=13)
    inputs = [f"run/weights-{step}.pt" for step in (12, 8, 4)]
    average(inputs)
    check(inputs, ["model/"])
    shutil.copy("out", "weights.pt")
    learner = new_learner(".")
    assert learner.restore_from_checkpoint()
    assert_loaded(learner.model, inputs, "model")


def test_open_clip():
    import open_clip
    from open_clip_train.main import main
    from PIL import Image

    tower = {"layers": 1, "width": 8}
    config = {"embed_dim": 8, "text_cfg": {**tower, "heads": 1, "context_length": 8}}
    config["vision_cfg"] = {**tower, "head_width": 8, "image_size": 16, "patch_size": 8}
    Path("tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config("tiny.json")
    for n in range(4):
        Image.new("RGB", (16, 16), (80 * n, 0, 90)).save(f"{n}.png")
    Path("a.csv").write_text("filepath\ttitle\n" + "".join(f"{n}.png\tred {n}\n" for n in range(4)))
    words = """--model tiny --logs . --train-data a.csv --val-data a.csv --batch-size 2
        --workers 0 --warmup 1 --device cpu --precision fp32 --save-most-recent"""
    main(f"{words} --name run --epochs 4".split())
    results = map(json.loads, Path("run/checkpoints/results.jsonl").read_text().splitlines())
    check_best({f"epoch_{row['epoch']}.pt": -row["clip_val_loss"] for row in results})
    inputs = [f"run/checkpoints/epoch_{epoch}.pt" for epoch in (4, 3, 2)]
    average(inputs)
    check(inputs, ["state_dict/"])
    assert_loaded(open_clip.create_model("tiny", pretrained="out"), inputs, "state_dict")
    main(f"{words} --name resumed --epochs 5 --resume out".split())
    assert [path.name for path in Path("resumed").rglob("epoch_?.pt")] == ["epoch_5.pt"]


def test_yolox():
    """Its loop needs CUDA, so this takes the steps, and calls what the loop does after an epoch."""
    from torch.utils.tensorboard import SummaryWriter
    from yolox.core import Trainer
    from yolox.exp import Exp
    from yolox.utils import ModelEMA

    def new_trainer(**options):
        exp = Exp()
        exp.depth, exp.width, exp.output_dir, exp.eval_interval = 0.33, 0.0625, ".", 1
        exp.warmup_epochs = 0
        args = Namespace(fp16=False, experiment_name="run", logger="tensorboard", **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("yolox.core.trainer.setup_logger", lambda *_, **__: None)  # Takes stdout.
            trainer = Trainer(exp, args)
        trainer.device, trainer.model, trainer.optimizer = (
            "cpu",
            exp.get_model(),
            exp.get_optimizer(2),
        )
        return trainer

    trainer = new_trainer()
    trainer.ema_model, trainer.tblogger = ModelEMA(trainer.model), SummaryWriter("run/tensorboard")
    precisions = iter([0.1, 0.6, 0.8, 0.3, 0.7])
    trainer.evaluator, trainer.exp.eval = None, lambda *_: (next(precisions), 0.9, "")
    for trainer.epoch in range(5):
        boxes = torch.tensor([[[1.0, 32, 32, 24, 24]]] * 2)
        trainer.optimizer.zero_grad()
        trainer.model(torch.rand(2, 3, 64, 64), boxes)["total_loss"].backward()
        trainer.optimizer.step()
        trainer.ema_model.update(trainer.model)
        trainer.after_epoch()
    trainer.tblogger.close()
    scores = {"epoch_3_ckpt.pth": 0.8, "epoch_5_ckpt.pth": 0.7}
    check_best(scores, "--metric", "val/COCOAP50_95", "--maximize")
    inputs = [f"run/epoch_{epoch}_ckpt.pth" for epoch in (5, 4, 3)]
    average(inputs)
    check(inputs, ["model/"])
    trainer = new_trainer(resume=True, ckpt="out", start_epoch=None)
    assert_loaded(trainer.resume_train(trainer.model), inputs, "model")


@pytest.fixture
def torchtune_weights(monkeypatch):
    """Trains for four epochs of two steps, and gives torchtune's reader of a checkpoint."""
    import torchtune
    import transformers
    from omegaconf import OmegaConf

    def component(name, **options):
        return {"_component_": name, **options}

    def checkpointer(folder, file):
        options = {"checkpoint_dir": folder, "checkpoint_files": [file], "model_type": "LLAMA2"}
        return component("torchtune.training.FullModelHFCheckpointer", output_dir="run", **options)

    samples = [{"tokens": row, "labels": row} for row in torch.randint(1, 32, (4, 8)).tolist()]
    monkeypatch.setattr("torchtune.datasets.alpaca_dataset", lambda tokenizer: samples)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16}
    llama = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(llama).save_pretrained("base")
    sizes = {"vocab_size": 32, "embed_dim": 8, "intermediate_dim": 16, "max_seq_len": 8}
    sizes.update(num_layers=1, num_heads=2, num_kv_heads=2)
    config = {
        "model": component("torchtune.models.llama2.llama2", **sizes),
        "checkpointer": checkpointer("base", "model.safetensors"),
        "tokenizer": component("argparse.Namespace", pad_id=0),
        "dataset": component("torchtune.datasets.alpaca_dataset"),
        "optimizer": component("torch.optim.AdamW", lr=0.01),
        "loss": component("torch.nn.CrossEntropyLoss"),
        "metric_logger": component(
            "torchtune.training.metric_logging.DiskLogger", log_dir="run/logs"
        ),
    }
    config.update(output_dir="run", device="cpu", dtype="bf16", seed=0, shuffle=True, batch_size=2)
    config.update(epochs=4, max_steps_per_epoch=None, gradient_accumulation_steps=1, compile=False)
    config.update(optimizer_in_bwd=False, resume_from_checkpoint=False)
    config.update(enable_activation_checkpointing=False)
    script = Path(torchtune.__file__).parents[1] / "recipes/full_finetune_single_device.py"
    config = OmegaConf.create(config)
    recipe = runpy.run_path(script)["FullFinetuneRecipeSingleDevice"](config)
    recipe.setup(config)
    recipe.train()
    recipe.cleanup()

    def weights(folder):
        reader = torchtune.config.instantiate(OmegaConf.create(checkpointer(folder, SHARD)))
        return reader.load_checkpoint()["model"]

    return weights


def test_torchtune(torchtune_weights):
    inputs = [f"run/epoch_{epoch}" for epoch in (3, 2, 1)]
    average(inputs)
    check(inputs, ["model.", "lm_head."], lambda folder: load_file(Path(folder, SHARD)))
    assert_mean(torchtune_weights("out"), [torchtune_weights(folder) for folder in inputs])


def test_the_steps_in_torchtunes_log_are_not_taken_for_epochs(torchtune_weights):
    result = json.loads(run("run", "--best", 2, "-o", "out", "--json").stdout)
    assert "error" in result or result["warnings"], result["scores"]
