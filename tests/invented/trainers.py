"""Invents a trainer and writes one run of it, whose right average is known."""

import json
import os
import random
import zipfile
from pathlib import Path

import torch

from contents import invent_odds_and_ends, invent_sets, realise, word
from score_logs import write_log


def nested(rng, items, depth=2):
    """Puts each item under a meaningless key, some of them within further mappings."""
    tree = {}
    while items:
        count = rng.randint(1, len(items))
        if depth > 0 and rng.random() < 0.25:
            tree[word(rng)] = nested(rng, items[:count], depth - 1)
            items = items[count:]
        else:
            tree[word(rng)], items = items[0], items[1:]
    return tree


class Trainer:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.is_ambiguous = False
        self.stride = rng.choice([10, 250, 1000])
        self.saves = list(range(1, rng.randint(6, 8)))
        self.losses = dict(zip(self.saves, (x / 1000 for x in rng.sample(range(100, 900), 9))))
        self.layout = rng.choice(5 * ["file"] + 2 * ["folder"] + 2 * ["tree"] + ["zip"])
        self.suffix = rng.choice([".pt", ".pth", ".ckpt", ".bin", "." + word(rng)[:4]])
        self.counts = rng.choice(["step", "epoch", "bare step", "bare save"])
        self.stem = rng.choice([word(rng), word(rng), "", "FedAvg", "bert_base", "swa_net"])
        self.home = Path(
            "run", rng.choice(["", "", "checkpoints", word(rng), f"{word(rng)}/{word(rng)}"])
        )
        self.scores_in = rng.choice([None, None, "state", "beside", "log", "log", "log", "table"])
        self.stores_step = rng.random() < 0.7
        self.score_file = word(rng)
        self.files = self.invent_files()
        self.paths = {}

    def invent_files(self):
        """What each file of one checkpoint holds, by the file's name."""
        rng = self.rng
        weights, others = invent_sets(rng)
        extras = invent_odds_and_ends(rng)
        if self.stores_step:
            step = lambda save: save * self.stride  # noqa: E731
            extras[word(rng)] = rng.choice([step, {word(rng): step, word(rng): 3}])
        if self.scores_in == "state":
            extras[word(rng)] = {"val_loss": self.losses.get, "train_loss": lambda save: 1 / save}
        if self.layout in ("tree", "zip"):
            files = {word(rng) + ".pth": item for item in weights + others}
            name = next(iter(files))
            files[name] = {word(rng): files[name], **extras}
            return files
        rest = weights[1:] + others
        rng.shuffle(rest)
        state = (
            {"model": weights[0], **nested(rng, rest)}
            if rng.random() < 0.3
            else nested(rng, weights[:1] + rest)
        )
        inner = rng.choice(["", word(rng) + "/"]) + word(rng) + self.suffix
        return {inner if self.layout == "folder" else "": {**state, **extras}}

    def number(self, save):
        return save * self.stride if "step" in self.counts else save

    def name(self, ending):
        suffix = {"file": self.suffix, "zip": ".zip"}.get(self.layout, "")
        return "_".join(filter(None, [self.stem, ending])) + suffix

    def write_checkpoint(self, name, save):
        path = self.paths[save] = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.layout == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                for member, tree in self.files.items():
                    with archive.open(member, "w") as file:
                        torch.save(realise(tree, save), file)
            return
        for inner, tree in self.files.items():
            (path / inner).parent.mkdir(parents=True, exist_ok=True)
            torch.save(realise(tree, save), path / inner)
        if self.layout != "file":
            (path / "settings.yaml").write_text("width: 16\n")

    def write_run(self):
        rng = self.rng
        label = "" if self.counts.startswith("bare") else self.counts
        has_final = self.scores_in in (None, "state") and rng.random() < 0.4
        for save in self.saves:
            is_final = has_final and save == self.saves[-1]
            self.write_checkpoint(
                self.name("final" if is_final else f"{label}{self.number(save)}"), save
            )
        self.is_ambiguous = has_final and not self.stores_step
        if not has_final and rng.random() < 0.25:
            os.symlink(self.paths[self.saves[-1]].name, self.home / self.name("latest"))
        if self.scores_in is None and rng.random() < 0.1:
            self.damage(self.paths[self.saves[-1]])

    def damage(self, path):
        self.is_ambiguous = True
        file = path / next(iter(self.files)) if path.is_dir() else path
        os.truncate(file, self.rng.choice([0, 300]))

    def write_scores(self):
        """Returns the options that ranking needs."""
        rng = self.rng
        if self.scores_in == "beside":
            for save, path in self.paths.items():
                note = (
                    path / self.score_file
                    if path.is_dir()
                    else self.home / f"{self.score_file}_{self.number(save)}"
                )
                Path(f"{note}.json").write_text(
                    json.dumps({"val_loss": self.losses[save], "lr": 0.1})
                )
        elif self.scores_in == "table":
            rows = [f"{path.name},{self.losses[save]}\n" for save, path in self.paths.items()]
            Path("table.csv").write_text("checkpoint,val_loss\n" + "".join(rows))
            return ["--metrics-from", "table.csv"]
        elif self.scores_in == "log":
            self.write_log()
        return ["--metric", "val_loss"] if rng.random() < 0.7 else []

    def write_log(self):
        rng = self.rng
        offset = rng.choice([0, 0, -1])
        rows = [(self.number(save) + offset, self.losses[save]) for save in self.saves]
        if rng.random() < 0.2:  # Training was killed, and resumed two saves back.
            rows[-2:-2] = [(number, 0.001) for number, _ in rows[-2:]]
        write_log(
            rng, rng.choice(["run", self.home]), "step" if "step" in self.counts else "epoch", rows
        )
        if self.layout == "file" and rng.random() < 0.15:  # Only some checkpoints are left.
            for save in rng.sample(self.saves, 2):
                self.paths.pop(save).unlink()
                self.saves.remove(save)
            for link in self.home.glob("*latest*"):
                link.unlink()
            self.is_ambiguous = "step" not in self.counts
