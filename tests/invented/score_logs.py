"""Invents the ways in which a trainer records its scores outside its checkpoints."""

import json
from pathlib import Path

from contents import word
from event_files import scalar

SPELLINGS = ["val_loss", "val/loss", "eval_loss", "Loss/valid", "valid_loss"]


def write_log(rng, folder, unit, rows):
    """`rows` has the number and the validation loss of each evaluation, in the order of logging."""
    kind = rng.choice(["csv", "long csv", "json lines", "text", "events", "event folders"])
    tag = rng.choice(SPELLINGS)
    folder = Path(folder, rng.choice(["", "", "logs", word(rng)]))
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "events" or kind == "event folders":
        if kind == "event folders":
            tag = "loss"
        for split in ("train", "val"):
            place = folder / split if kind == "event folders" else folder
            place.mkdir(exist_ok=True)
            with open(place / "events.out.tfevents.1700000000.host", "ab") as log:
                for time, (number, loss) in enumerate(rows):
                    name = tag if split == "val" or kind == "event folders" else "train_loss"
                    log.write(scalar(name, number, loss if split == "val" else 1 - loss, time))
        return
    if kind == "csv":
        lines = [f"{unit},train_loss,{tag},lr"] + [f"{n},{1 - x},{x},0.001" for n, x in rows]
    elif kind == "long csv":
        lines = [f"{unit},{word(rng)},loss"]
        lines += [line for n, x in rows for line in (f"{n},train,{1 - x}", f"{n},val,{x}")]
    elif kind == "json lines":
        lines = [json.dumps({unit: n, "train_loss": 1 - x, tag: x}) for n, x in rows]
    else:
        form = rng.choice(
            [
                "{unit}: {n}\ttrain_loss: {y:.4f}\t{tag}: {x:.4f}",
                "12:00:01 INFO {Unit} [{n}/9000], Train Loss: {y:.4f}, Val Loss: {x:.4f}",
                "{unit} {n}: train loss {y:.4f}, val loss {x:.4f}",
                "{unit}={n} | train: loss={y:.4f} | valid: loss={x:.4f}",
            ]
        )
        lines = ["starting with lr: 0.001"] + [
            form.format(unit=unit, Unit=unit.title(), tag=tag, n=n, x=x, y=1 - x) for n, x in rows
        ]
    suffix = {"json lines": rng.choice([".jsonl", ".txt"]), "text": ".log"}.get(kind, ".csv")
    ending = rng.choice(["\n", "\r\n"])
    (folder / (word(rng) + suffix)).write_bytes((ending.join(lines) + ending).encode())
