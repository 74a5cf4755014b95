"""Runs in the layouts of public trainers that have no profile, rebuilt from their saving code.

Each function writes a run, and returns the commands to try on it. A command lists the options, the
saves that it must choose, and the paths within a checkpoint at which their mean must be found.
"""

import argparse
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from checkpoints import load, save
from command import run
from event_files import scalar

SAVES = range(1, 7)
LOSSES = dict(zip(SAVES, (0.9, 0.4, 0.2, 0.7, 0.3, 0.8)))
NEWEST, BEST = [6, 5, 4], [3, 5]
TRAINERS = []


def trainer(function):
    TRAINERS.append(function)
    return function


@dataclass
class Command:
    words: str
    saves: list  # Empty if a refusal is the right answer.
    means: tuple = ("model",)  # "a/b" is state["a"]["b"], and "FILE:a" is in a folder's FILE.


def net(number, seed=0, prefix=""):
    """A state dict whose first bias is the number of the save."""
    start = torch.randn(16, 12 + seed, generator=torch.Generator().manual_seed(seed))
    return {
        prefix + "fc.weight": start + 0.01 * number,
        prefix + "fc.bias": torch.full((16,), float(number)),
    }


def adam(number):
    moments = {0: {"step": torch.tensor(1.0 * number), "exp_avg": torch.randn(16, 12)}}
    return {"state": moments, "param_groups": [{"lr": 0.1, "params": [0]}]}


def append(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode() + b"\n")


def log_event(folder, tag, step, value):
    append(f"{folder}/events.out.tfevents.1700000000.host.1.0", scalar(tag, step, value))


def unit(number, size):
    vector = torch.randn(size, generator=torch.Generator().manual_seed(number))
    return vector / vector.norm()


# Vision.


@trainer
def swin_transformer():
    for n in SAVES:
        best = 100 - 100 * min(LOSSES[m] for m in SAVES[:n])
        model = {**net(n), "attn.relative_position_index": torch.arange(16).reshape(4, 4)}
        state = {"model": model, "optimizer": adam(n), "max_accuracy": best, "epoch": n - 1}
        save(f"run/ckpt_epoch_{n - 1}.pth", {**state, "config": {"MODEL": {"RESUME": str(n // 4)}}})
        append("run/log_rank0.txt", f"INFO Train: [{n - 1}/300][0/1251]\tloss 3.1 (3.2)")
        append("run/log_rank0.txt", f"INFO  * Acc@1 {100 - 100 * LOSSES[n]:.3f} Acc@5 99.000")
    # The accuracy is on a line that has no epoch, and `max_accuracy` is only the record so far.
    return [Command("--last 3", NEWEST), Command("--best 2", [])]


@trainer
def dino():
    for n in SAVES:
        state = {"student": net(n, prefix="module."), "teacher": net(n), "optimizer": adam(n)}
        state.update(epoch=20 * n - 19, args=argparse.Namespace(lr=0.1))
        state["dino_loss"] = {"center": torch.full((1, 16), n / 10)}
        if n < 6:
            save(f"run/checkpoint{20 * n - 20:04}.pth", state)
        save("run/checkpoint.pth", state)
    for epoch in range(101):
        append("run/log.txt", json.dumps({"train_loss": 9 - epoch / 20, "epoch": epoch}))
    return [Command("--last 3", NEWEST, ("student", "teacher"))]


@trainer
def moco():
    for n in SAVES:
        queue = torch.nn.functional.normalize(torch.randn(8, 32), dim=0)
        model = {**net(n, prefix="module.encoder_q."), **net(n, prefix="module.encoder_k.")}
        model.update({"module.queue": queue, "module.queue_ptr": torch.tensor([12 * n % 32])})
        state = {"epoch": n, "arch": "resnet50", "state_dict": model, "optimizer": adam(n)}
        save(f"run/checkpoint_{n - 1:04d}.pth.tar", state)
    return [Command("--last 3 --integers keep", NEWEST, ("state_dict",))]


@trainer
def yolox():
    for n in SAVES:
        precision, best = 1 - LOSSES[n], 1 - min(LOSSES[m] for m in SAVES[:n])
        state = {"start_epoch": 10 * n, "model": net(n), "optimizer": adam(n), "best_ap": best}
        save("run/latest_ckpt.pth", {**state, "curr_ap": None})
        for name in ["last_epoch", f"epoch_{10 * n}"] + ["best"] * (precision == best):
            save(f"run/{name}_ckpt.pth", {**state, "curr_ap": precision})
        if n == 5:
            save("run/last_mosaic_epoch_ckpt.pth", {**state, "curr_ap": None})
        log_event("run/tensorboard", "val/COCOAP50_95", 10 * n, precision)
        log_event("run/tensorboard", "val/COCOAP50", 10 * n, n / 10)
    return [
        Command("--last 3", NEWEST),
        Command("--best 2 --metric curr_ap --maximize", BEST),
        Command("--best 2 --metric val/COCOAP50_95 --maximize", BEST),
    ]


# Speech.


@trainer
def hifi_gan():
    for n in SAVES:
        save(f"run/g_{5000 * n:08d}", {"generator": net(n)})
        scales = {**net(n, 2), "fc.weight_u": unit(n, 16), "fc.weight_v": unit(n, 14)}
        state = {"mpd": net(n, 1), "msd": scales, "optim_g": adam(n), "optim_d": adam(n)}
        save(f"run/do_{5000 * n:08d}", {**state, "steps": 5000 * n, "epoch": n})
    for step in range(0, 30001, 1000):
        log_event("run/logs", "validation/mel_spec_error", step, LOSSES.get(step / 5000, 0.01))
    return [
        Command("--last 3", []),  # Either series may be meant.
        Command(r"--last 3 --pattern g_(\d+)", NEWEST, ("generator",)),
        Command(r"--best 2 --pattern g_(\d+)", BEST, ("generator",)),
        Command(r"--last 3 --pattern do_(\d+)", NEWEST, ("mpd", "msd")),
    ]


@trainer
def vits():
    for n in SAVES:
        for seed, name in enumerate("GD"):
            # Its "iteration" is the epoch.
            state = {"model": net(n, seed), "iteration": 1 + n // 2, "optimizer": adam(n)}
            save(f"run/{name}_{1000 * n}.pth", state)
    return [
        Command("--last 3", []),
        Command(r"--last 3 --pattern G_(\d+)\.pth", NEWEST),
        Command(r"--last 2 --until 5000 --pattern G_(\d+)\.pth", [5, 4]),
    ]


@trainer
def tacotron2():
    for n in SAVES:
        step = 1000 * (n - 1)
        save(
            f"run/checkpoint_{step}",
            {"iteration": step, "state_dict": net(n), "optimizer": adam(n)},
        )
        log_event("run/logdir", "validation.loss", step, LOSSES[n])
        log_event("run/logdir", "training.loss", step, 1 / n)
    return [
        Command("--last 3", NEWEST, ("state_dict",)),
        Command("--best 2", BEST, ("state_dict",)),
    ]


# Diffusion.


@trainer
def guided_diffusion():
    append("run/progress.csv", "grad_norm,loss,mse,samples,step")
    for n in SAVES:
        step = 10000 * n
        save(f"run/model{step:06d}.pt", net(n))
        save(f"run/ema_0.9999_{step:06d}.pt", net(n - 0.5))
        save(f"run/opt{step:06d}.pt", adam(n))
        append("run/progress.csv", f"1.0,{LOSSES[n]},0.1,{8 * step},{step}")
    return [
        Command("--last 3", []),
        Command(r"--last 3 --pattern model(\d+)\.pt", NEWEST, ("",)),
        Command(r"--best 2 --metric loss --pattern model(\d+)\.pt", BEST, ("",)),
    ]


@trainer
def k_diffusion():
    append("run/model_metrics.csv", "step,time,loss,fid,kid")
    for n in SAVES:
        state = {"config": {"model": {"type": "image_v1"}}, "model": net(n), "model_ema": net(n)}
        state.update(opt=adam(n), sched={"last_epoch": 10000 * n}, epoch=n, step=10000 * n)
        state.update(ema_stats={"loss": 1 / n}, demo_gen=torch.manual_seed(n).get_state())
        save(f"run/model_{10000 * n:08}.pth", state)
        append("run/model_metrics.csv", f"{10000 * n},{n}.5,{1 / n},{100 * LOSSES[n]},0.01")
    append("run/model_state.json", json.dumps({"latest_checkpoint": "model_00060000.pth"}))
    sets = ("model", "model_ema")
    return [Command("--last 3", NEWEST, sets), Command("--best 2 --metric fid", BEST, sets)]


@trainer
def score_sde():
    for n in SAVES:
        step = 50000 * n + 1
        ema = {"decay": 0.999, "num_updates": step, "shadow_params": list(net(n).values())}
        state = {"optimizer": adam(n), "model": net(n, prefix="module."), "ema": ema, "step": step}
        save(f"run/checkpoints/checkpoint_{n}.pth", state)
        save("run/checkpoints-meta/checkpoint.pth", state)
    for step in range(0, 300001, 10000):
        log_event("run/tensorboard", "eval_loss", step, LOSSES.get(step / 50000, 0.01))
    sets = ("model", "ema/shadow_params")
    return [
        Command("--last 3", NEWEST, sets),
        Command("--last 2 --until 250001", [5, 4], sets),
        Command("--best 2 --metric eval_loss", BEST, sets),
    ]


# Language.


@trainer
def rwkv():
    save("run/rwkv-init.pth", net(0))
    for n in SAVES:
        state = {name: tensor.bfloat16() for name, tensor in net(n).items()}
        save(f"run/rwkv-{10 * n - 10 if n < 6 else 'final'}.pth", state)
        append("run/train_log.txt", f"{10 * n - 10} {LOSSES[n]:.6f} 20.1 0.00060000 2024-05-01 {n}")
    # Nothing says how far the final file is, and the log's columns have no names.
    return [Command("--last 3", []), Command("--best 2", [])]


@trainer
def build_nanogpt():
    for n in SAVES:
        model = net(n, prefix="_orig_mod.")
        save(
            f"run/model_{5000 * n:05d}.pt",
            {"model": model, "step": 5000 * n, "val_loss": LOSSES[n]},
        )
        append("run/log.txt", f"{5000 * n} val {LOSSES[n]:.4f}\n{5000 * n} train 3.1")
    return [Command("--last 3", NEWEST), Command("--best 2", BEST)]


@trainer
def open_clip():
    for n in SAVES:
        model = {**net(n, prefix="module."), "module.logit_scale": torch.tensor(2.0 + n)}
        state = {"epoch": n, "name": "clip", "state_dict": model, "optimizer": adam(n)}
        save(f"run/checkpoints/epoch_{n}.pt", state)
        save("run/checkpoints/epoch_latest.pt", state)
        scores = {"image_to_text_R@1": 1 - LOSSES[n], "clip_val_loss": LOSSES[n], "epoch": n}
        append("run/checkpoints/results.jsonl", json.dumps(scores))
        append(
            "run/out.log",
            f"2024-05-01,10:00:00 | INFO | Eval Epoch: {n} clip_val_loss: {LOSSES[n]:.4f}",
        )
    return [
        Command("--last 3", NEWEST, ("state_dict",)),
        Command("--best 2", BEST, ("state_dict",)),
        Command("--best 2 --metric image_to_text_R@1 --maximize", BEST, ("state_dict",)),
    ]


# Reinforcement learning.


@trainer
def rsl_rl():
    iterations = dict(zip(SAVES, (0, 50, 100, 150, 200, 229)))
    for n, iteration in iterations.items():
        normaliser = {"_mean": torch.full((1, 16), float(n)), "count": torch.tensor(4096 * n)}
        state = {"model_state_dict": net(n), "optimizer_state_dict": adam(n), "iter": iteration}
        save(f"run/model_{iteration}.pt", {**state, "obs_norm_state_dict": normaliser})
    rewards = {iteration: 1 - LOSSES[n] for n, iteration in iterations.items()}
    for iteration in range(230):
        log_event("run", "Train/mean_reward", iteration, rewards.get(iteration, 0.5))
    sets = ("model_state_dict", "obs_norm_state_dict")
    return [Command("--last 3", NEWEST, sets), Command("--best 2 --metric mean_reward", BEST, sets)]


@trainer
def rl_games():
    for n in SAVES:
        reward = round(100 * (0.6 - LOSSES[n]), 4)
        best = round(100 * (0.6 - min(LOSSES[m] for m in SAVES[:n])), 4)
        state = {"model": net(n), "epoch": 50 * n, "frame": 409600 * n, "optimizer": adam(n)}
        state.update(assymetric_vf_nets=net(n, 1), last_mean_rewards=best, env_state=None)
        save(f"run/nn/last_Ant_ep_{50 * n}_rew_{reward}.pth", state)
        if reward == best:
            save("run/nn/Ant.pth", state)
    for epoch in range(1, 301):
        log_event("run/summaries", "rewards/iter", epoch, 100 * (0.6 - LOSSES.get(epoch / 50, 0.5)))
    sets = ("model", "assymetric_vf_nets")
    return [
        Command("--last 3", NEWEST, sets),
        Command("--best 2 --metric rew --maximize", BEST, sets),
    ]


@trainer
def skrl():
    for n in SAVES:
        policy = {**net(n), "log_std_parameter": torch.full((4,), -n / 10)}
        scaler = {
            "running_mean": torch.full((16,), n).double(),
            "current_count": torch.tensor(9.0 * n),
        }
        state = {
            "policy": policy,
            "value": net(n, 1),
            "optimizer": adam(n),
            "state_preprocessor": scaler,
        }
        save(f"run/checkpoints/agent_{800 * n}.pt", state)
        if n == 3:
            save("run/checkpoints/best_agent.pt", state)
        log_event("run", "Reward / Total reward (mean)", 800 * n, 1 - LOSSES[n])
    sets = ("policy", "value", "state_preprocessor")
    return [Command("--last 3", NEWEST, sets), Command("--best 2", BEST, sets)]


@trainer
def sample_factory():
    for n in SAVES:
        state = {
            "train_step": 96 * n,
            "env_steps": 98304 * n,
            "best_performance": 0.8,
            "model": net(n),
        }
        state.update(optimizer=adam(n), curr_lr=1e-4)
        numbers = f"{96 * n:09d}_{98304 * n}"
        if n >= 4:
            save(f"run/checkpoint_p0/checkpoint_{numbers}.pth", state)
        if n == 3:
            save(f"run/checkpoint_p0/best_{numbers}_reward_0.800.pth", state)
        if n % 2 == 0:
            save(f"run/checkpoint_p0/milestones/checkpoint_{numbers}.pth", state)
    return [Command("--last 3", NEWEST)]


# More trainers, from all five fields.


@trainer
def convnext():
    for n in SAVES:
        state = {"model": net(n), "optimizer": adam(n), "epoch": 293 + n, "model_ema": net(n)}
        if n >= 4:
            save(f"run/checkpoint-{293 + n}.pth", state)
        if n in (2, 3):
            name = "best" if n == 3 else "best-ema"
            save(f"run/checkpoint-{name}.pth", {**state, "epoch": name})
    for epoch in range(300):
        accuracy = 100 - 100 * LOSSES.get(epoch - 293, 0.95)
        scores = {"train_loss": 2.5, "test_acc1": accuracy, "epoch": epoch, "test_acc1_ema": 1.0}
        append("run/log.txt", json.dumps(scores))
    # The best files store "best" as their epoch, so nothing says how old they are.
    return [
        Command("--last 3", []),
        Command(r"--last 3 --pattern checkpoint-(\d+)\.pth", NEWEST, ("model", "model_ema")),
        Command(
            r"--best 2 --metric test_acc1 --pattern checkpoint-(\d+)\.pth", [5, 4], ("model_ema",)
        ),
    ]


@trainer
def styletts2():
    for n in SAVES:
        modules = {"decoder": net(n, prefix="module."), "predictor": net(n, 1), "mpd": net(n, 2)}
        state = {"net": modules, "optimizer": [(key, adam(n)) for key in modules], "iters": 70 * n}
        state.update(val_loss=torch.tensor(LOSSES[n]), epoch=2 * n - 1)
        save(f"run/epoch_2nd_{2 * n - 1:05d}.pth", state)
    sets = ("net/decoder", "net/mpd")
    return [Command("--last 3", NEWEST, sets), Command("--best 2", BEST, sets)]


@trainer
def fastspeech2():
    for n in SAVES:
        save(f"run/ckpt/LJSpeech/{100000 * n}.pth.tar", {"model": net(n), "optimizer": adam(n)})
    for step in range(50000, 600001, 50000):
        loss = LOSSES.get(step / 100000, 0.01)
        for split, value in ("val", loss), ("train", 1 - loss):
            log_event(f"run/log/LJSpeech/{split}", "Loss/total_loss", step, value)
            line = f"Validation Step {step}" if split == "val" else f"Step {step}/900000"
            line += f", Total Loss: {value:.4f}, Mel Loss: 0.1, Pitch Loss: 0.2"
            append(f"run/log/LJSpeech/{split}/log.txt", line)
    return [Command("--last 3", NEWEST), Command("--best 2 --metric total_loss", BEST)]


@trainer
def diffwave():
    for n in SAVES:
        state = {
            "step": 819 * n,
            "model": net(n),
            "optimizer": adam(n),
            "params": {"batch_size": 16},
        }
        save(f"run/weights-{819 * n}.pt", {**state, "scaler": {}})
    os.symlink("weights-4914.pt", "run/weights.pt")
    return [Command("--last 3", NEWEST)]


@trainer
def diffusion_policy():
    for n in SAVES:
        modules = {"model": net(n), "ema_model": net(n), "optimizer": adam(n)}
        state = {"cfg": {"horizon": 16}, "state_dicts": modules, "pickles": {"epoch": bytes([n])}}
        score = 1 - LOSSES[n]
        save(f"run/checkpoints/epoch={50 * n:04d}-test_mean_score={score:.3f}.ckpt", state)
        save("run/checkpoints/latest.ckpt", state)
    sets = ("state_dicts/model", "state_dicts/ema_model")
    return [Command("--last 3", NEWEST, sets), Command("--best 2 --maximize", BEST, sets)]


@trainer
def composer():
    for n in SAVES:
        ema = {"ema_model": {"named_parameters_dict": net(n), "named_buffers_dict": {}}}
        state = {
            "model": net(n),
            "optimizers": {"DecoupledAdamW": adam(n)},
            "algorithms": [("EMA", ema)],
        }
        state["timestamp"] = {
            "Timestamp": {"epoch": n // 4, "batch": 500 * n, "batch_in_epoch": 500 * (n % 4)}
        }
        rng = [{"torch": torch.manual_seed(n).get_state()}]
        save(f"run/ep{n // 4}-ba{500 * n}-rank0.pt", {"state": state, "rng": rng})
    os.symlink("ep1-ba3000-rank0.pt", "run/latest-rank0.pt")
    sets = ("state/model", "state/algorithms/0/1/ema_model/named_parameters_dict")
    return [Command("--last 3", NEWEST, sets)]


@trainer
def torchtune():
    for n in SAVES:
        save(f"run/epoch_{n - 1}/model-00001-of-00001.bin", net(n))
        append(f"run/epoch_{n - 1}/config.json", '{"model_type": "llama"}')
        append("run/logs/log_1700000000.txt", f"Step {100 * n} | loss:{LOSSES[n]} lr:2e-05 ")
    save("run/recipe_state/recipe_state.pt", {"optimizer": adam(5), "epochs_run": 5, "seed": 1})
    # The log counts steps, and the checkpoints know only their epochs.
    return [Command("--last 3", NEWEST, ("",)), Command("--best 2", [])]


@trainer
def tianshou():
    for n in SAVES:
        state = {
            **net(n, prefix="policy.actor."),
            **net(n, 1, "critic."),
            **net(n, 1, "critic_old."),
        }
        save(f"run/checkpoint_{n}.pth", {"model": state, "optim": adam(n)})
        log_event("run", "test/returns_stat/mean", 50000 * n, 1 - LOSSES[n])
        if n == 3:
            save("run/policy.pth", state)
    return [Command("--last 3", NEWEST)]


def last_array(place):
    """The bias, or whatever else holds the number of the save."""
    file, _, path = place.rpartition(":")
    state = load(Path("out", file))
    for key in filter(None, path.split("/")):
        state = state[int(key) if key.isdigit() else key]
    values = state.values() if isinstance(state, dict) else state
    return next(t for t in values if t.is_floating_point() and t.numel() == 16).float()


def verdict_of(command):
    shutil.rmtree("out", ignore_errors=True)
    Path("out").unlink(missing_ok=True)
    result = json.loads(run("run", *command.words.split(), "-o", "out", "--json").stdout)
    if "error" in result:
        return "refused", result["error"]["message"]
    if result["warnings"]:
        return "warned", result["warnings"]
    mean = sum(command.saves) / max(len(command.saves), 1)
    is_right = command.saves and all(
        last_array(place).sub(mean).abs().max() < 1e-5 for place in command.means
    )
    return "right" if is_right else "wrong", [
        os.path.basename(item["path"]) for item in result["inputs"]
    ]


@pytest.mark.parametrize("write_run", TRAINERS)
def test_the_average_is_right_where_the_files_say_enough(write_run):
    for command in write_run():
        verdict, details = verdict_of(command)
        assert verdict in (("right",) if command.saves else ("refused", "warned")), (
            command,
            details,
        )
