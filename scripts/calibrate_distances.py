"""Trains small real models, and prints the table of distances that is in docs/diagnostics.md.

.deps/trainers/bin/python scripts/calibrate_distances.py build/bin/ckavg

It downloads distilgpt2, and trains on the text of Python's own help.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

TEXT = "\n".join(topics.values())
BASE = "distilbert/distilgpt2"


def train(model: Any, tokens: torch.Tensor, rate: float, saves: list[int], run: Path) -> list[Path]:
    """Gives the checkpoints, which are saved after each of those numbers of steps."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    for step in range(max(saves) + 1):
        if step in saves:
            model.save_pretrained(run / f"step-{step}")
        starts = torch.randint(len(tokens) - 32, (4,))
        batch = torch.stack([tokens[start : start + 32] for start in starts])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return [run / f"step-{step}" for step in saves]


def from_scratch(seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def pretrained(seed: int, lora: bool = False) -> Any:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    return peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True)) if lora else model


def make_cases(work: Path) -> dict[str, list[Path]]:
    letters = torch.tensor(list(TEXT.encode()))
    words = torch.tensor(transformers.AutoTokenizer.from_pretrained(BASE)(TEXT).input_ids)
    model = from_scratch(1)
    first = train(model, letters, 1e-3, [0, 10, 20, 1600, 1800, 2000], work / "first")
    diverged = train(model, letters, 1.0, [20], work / "diverged")
    second = train(from_scratch(2), letters, 1e-3, [2000], work / "second")
    tuned = [train(pretrained(s), words, 1e-4, [20], work / f"tuned{s}")[0] for s in (1, 2)]
    lora = train(pretrained(1, True), words, 1e-3, [1, 2, 3, 30, 35, 40], work / "lora1")
    other_lora = train(pretrained(2, True), words, 1e-3, [40], work / "lora2")
    return {
        "From scratch: steps 0, 10 and 20": first[:3],
        "From scratch: steps 1,600, 1,800 and 2,000": first[3:],
        "From scratch: steps 0 and 2,000": [first[0], first[-1]],
        "Two fine-tunes of distilgpt2": tuned,
        "LoRA: steps 1, 2 and 3": lora[:3],
        "LoRA: steps 30, 35 and 40": lora[3:],
        "From scratch: two seeds": [first[-1], *second],
        "LoRA: two seeds": [lora[-1], *other_lora],
        "From scratch, and then a learning rate of 1": [*first[3:], *diverged],
    }


def main(ckavg: str) -> None:
    print("| Inputs | Largest distance | Warning |\n| --- | ---: | --- |")
    with tempfile.TemporaryDirectory() as work:
        for name, inputs in make_cases(Path(work)).items():
            command = [ckavg, *map(str, inputs), "-o", f"{work}/out", "--dry-run", "--json", "-q"]
            result = json.loads(subprocess.check_output(command))
            distance = max(item["distance"] for item in result["inputs"])
            codes = {item["code"] for item in result["diagnostics"]} & {"unrelated", "diverged"}
            print(f"| {name} | {distance:.2g} | {', '.join(sorted(codes)) or 'none'} |")


if __name__ == "__main__":
    main(sys.argv[1])
