"""Invents runs whose true order it knows. The choice is right, or ckavg warns or refuses."""

import json
import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch

from command import run

STEMS = [
    "",
    "model",
    "checkpoint",
    "ckpt",
    "resnet50",
    "gpt2_small",
    "MyNet",
    "bert-base",
    "vit_b16",
]
SETTINGS = ["", "", "", "lr0.001", "bs32", "seed42", "fold3", "rank0", "v2", "2024-05-17", "7b"]
EPOCHS = ["epoch{}", "epoch_{}", "epoch={:02}", "ep{}", "{}epoch", "Epoch-{:03}", "e{}"]
STEPS = ["step{}", "step={}", "iter_{:07}", "global_step{}", "{}steps", "it{}", "updates-{}"]
BATCHES = ["batch{}", "batch_{}", "iter{}", "step_{}"]
SCORES = ["acc{:.3f}", "val_acc={:.4f}", "f1_{:.3f}", "bleu-{:.3f}", "top1_{:.3f}", "mIoU{:.3f}"]
SUFFIXES = [".pt", ".pth", ".ckpt", ".pth.tar", ".bin"]
PARTINGS = ["fold{}", "seed{}", "rank{}", "trial_{}", "run{}", "lr0.0{}1", "{}", "exp{}", "depth{}"]


@dataclass
class Save:
    training: int
    epoch: int
    batch: int
    step: int
    score: float

    def weights(self):
        """The first element says which save this is, whatever its file is called."""
        start = torch.randn(16, 16, generator=torch.Generator().manual_seed(self.training))
        matrix = start + 1e-6 * self.step
        return {"tag": torch.tensor([self.training, self.step]).float(), "weight": matrix}


@dataclass
class Invention:
    """`saves` are those of the training that the user means, oldest first."""

    rng: random.Random
    saves: list = field(default_factory=list)
    is_ambiguous: bool = False

    def __post_init__(self):
        rng = self.rng
        self.per_epoch = rng.choice([1, 1, 2, 3])
        self.stride = rng.choice([7, 100, 250, 1000])
        self.stores = rng.choice([(), (), ("step",), ("epoch", "step"), ("epoch", "step", "acc")])
        self.joint, self.suffix = rng.choice("__-"), rng.choice(SUFFIXES)
        self.start = [rng.choice(STEMS), rng.choice(SETTINGS)]
        self.score = rng.choice(SCORES) if rng.random() < 0.4 else ""
        epoch, step, batch = rng.choice(EPOCHS), rng.choice(STEPS), rng.choice(BATCHES)
        began = datetime(2024, 12, 31, 22)
        schemes = [
            lambda s: [step.format(s.step)],
            lambda s: [epoch.format(s.epoch), step.format(s.step)],
            lambda s: [step.format(s.step), epoch.format(s.epoch)],
            lambda s: [epoch.format(s.epoch), batch.format(s.batch)],
            lambda s: [str(s.step)],
            lambda s: [f"{s.step:08}"],
            lambda s: [str(s.epoch), str(s.step)],
            lambda s: [f"step{s.step / 1000:g}k"],
            lambda s: [f"{began + timedelta(minutes=17 * s.step // self.stride):%Y%m%d_%H%M%S}"],
            lambda s: [f"epoch_{s.step / self.stride / self.per_epoch:.2f}"],
        ]
        if self.per_epoch == 1:
            schemes += 3 * [lambda s: [epoch.format(s.epoch)]]
        self.scheme = rng.choice(schemes)

    def train(self, training):
        count = self.rng.randint(4, 12)
        scores = self.rng.sample(range(100, 999), count)
        first = self.rng.choice([0, 0, 5, 95])
        return [
            Save(
                training,
                epoch=1 + n // self.per_epoch,
                batch=(1 + n % self.per_epoch) * self.stride,
                step=(1 + n) * self.stride,
                score=score / 1000,
            )
            for n, score in enumerate(scores, first)
        ]

    def name(self, save, mark=""):
        parts = [*self.start, mark, *self.scheme(save), self.score.format(save.score)]
        return self.joint.join(filter(None, parts)) + self.suffix

    def write(self, name, save):
        stored = {"epoch": save.epoch, "step": save.step, "acc": save.score}
        state = {key: stored[key] for key in self.stores}
        weights = save.weights()
        torch.save({"model": weights, **state} if state else weights, Path("run", name))

    def add_copies_and_strays(self):
        rng, suffix = self.rng, self.suffix
        best = max(self.saves, key=lambda save: save.score)
        if rng.random() < 0.4:
            self.write(rng.choice(["last", "latest", "checkpoint_last"]) + suffix, self.saves[-1])
        if rng.random() < 0.4:
            self.write(rng.choice(["best", "model_best", "best_model"]) + suffix, best)
        if rng.random() < 0.2:
            self.write(rng.choice(["pretrained", "init_v2"]) + suffix, Save(99, 50, 1, 10**6, 0.0))
        if rng.random() < 0.2:
            torch.save({"state": {}, "param_groups": []}, f"run/optimizer{suffix}")
        if rng.random() < 0.15:
            for save in self.saves:
                torch.save({"last_epoch": save.epoch}, f"run/scheduler_{save.step}.pt")
        if rng.random() < 0.3:
            for name in ("train_2024.log", "config.json", "samples_100.png", "samples_200.png"):
                Path("run", name).write_text("not a checkpoint at all, only some text")

    def build(self):
        rng = self.rng
        self.saves = self.train(0)
        twist = rng.choice(12 * [None] + ["folds", "folds", "rerun", "final", "final"])
        parting = rng.choice(PARTINGS) if twist == "folds" else ""
        for save in self.saves:
            self.write(self.name(save, parting.format(0)), save)
        if twist in ("folds", "rerun"):
            self.is_ambiguous = True
            for save in self.train(1):
                self.write(self.name(save, parting.format(1)), save)
        if twist == "final":  # Training went on after the last numbered save.
            last = self.saves[-1]
            self.saves.append(Save(0, last.epoch + 1, self.stride, last.step + self.stride, 0.05))
            self.write("final" + self.suffix, self.saves[-1])
            self.is_ambiguous = not self.stores
        if not self.is_ambiguous:
            self.add_copies_and_strays()
        if rng.random() < 0.3:  # As after `cp -r`.
            for time, name in enumerate(sorted(os.listdir("run"))):
                os.utime(Path("run", name), (time, time))
        return twist


def tags_of(result):
    states = [torch.load(item["path"]) for item in result["inputs"]]
    return [tuple(state.get("model", state)["tag"].int().tolist()) for state in states]


def outcome(seed):
    invention = Invention(random.Random(seed))
    twist = invention.build()
    count = invention.rng.randint(2, 4)
    saves = invention.saves[::-1]
    flags = ["--last", count]
    if (invention.score or "acc" in invention.stores) and invention.rng.random() < 0.4:
        saves.sort(key=lambda save: -save.score)
        flags = ["--best", count] + (["--metric", "acc"] if "acc" in invention.stores else [])

    done = run("run", *flags, "-o", "out.pt", "--dry-run", "--json")
    result = json.loads(done.stdout)
    if "error" in result:
        assert result["error"]["kind"] == "selection", (seed, result)
        verdict = "refused"
    elif result["warnings"]:
        verdict = "warned"
    elif twist in ("folds", "rerun"):
        # Either training may be meant, but a silent choice must not mix them.
        verdict = "right" if len({training for training, _ in tags_of(result)}) == 1 else "wrong"
    else:
        expected = [(save.training, save.step) for save in saves[:count]]
        verdict = "right" if tags_of(result) == expected else "wrong"
    if verdict == "wrong" or (verdict != "right" and not invention.is_ambiguous):
        print(seed, verdict, flags, sorted(os.listdir("run")), done.stderr, sep="\n  ")
    return "ambiguous" if invention.is_ambiguous else "clear", verdict


@pytest.mark.heavy
def test_the_choice_is_right_or_ckavg_objects():
    counts = Counter()
    for seed in range(int(os.environ.get("CKAVG_INVENTED_RUNS", 1000))):
        os.mkdir("run")
        counts[outcome(seed)] += 1
        shutil.rmtree("run")
    print(sorted(counts.items()))
    clear = sum(count for (kind, _), count in counts.items() if kind == "clear")
    assert counts["clear", "wrong"] == counts["ambiguous", "wrong"] == 0
    assert counts["clear", "right"] >= 0.95 * clear
