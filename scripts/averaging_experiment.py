"""Trains a small language model, and prints the table of losses that is in docs/methods.md.

.deps/trainers/bin/python scripts/averaging_experiment.py build/bin/ckavg

The text is Python's own help. The search sees only the validation part of it.
"""

import os
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src" / "python"))
import ckavg

CONTEXT = 64
STEPS = 3000
STEPS_PER_SAVE = 100


def split_text() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rows of bytes to train on, to validate and to test. The help repeats some of its passages."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))

    def rows(places: range) -> torch.Tensor:
        chosen = [text for i, text in enumerate(paragraphs) if i % 10 in places]
        data = torch.tensor(list("\n\n".join(chosen).encode()))
        return data.unfold(0, CONTEXT, CONTEXT)

    return rows(range(8)), rows(range(8, 9)), rows(range(9, 10))


def train(model: Any, rows: torch.Tensor, run: Path) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, STEPS + 1):
        batch = rows[torch.randint(len(rows), (16,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        if step % STEPS_PER_SAVE == 0:
            torch.save({"model": model.state_dict(), "step": step}, run / f"step_{step}.pt")


def loss_of(model: Any, rows: torch.Tensor) -> float:
    with torch.no_grad():
        return float(model.eval()(rows, labels=rows).loss)


def main() -> None:
    os.environ["CKAVG_EXECUTABLE"] = str(Path(sys.argv[1]).resolve())
    torch.manual_seed(0)
    torch.set_num_threads(1)
    training, validation, test = split_text()
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=CONTEXT, n_embd=64, n_layer=2, n_head=4
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
    model = transformers.GPT2LMHeadModel(config)

    def print_row(name: str) -> None:
        print(f"| {name} | {loss_of(model, validation):.4f} | {loss_of(model, test):.4f} |")

    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        train(model, training, run)
        print("| Model | Validation loss | Held-out loss |\n| --- | ---: | ---: |")
        print_row("The last checkpoint")
        ckavg.average_into(model, run, last=5)
        print_row("The plain average, `--last 5`")
        result = ckavg.search(
            run,
            run / "search" / "best.pt",
            model=model,
            score=lambda live: loss_of(live, validation),
            minimize=True,
        )
        print_row(f"The search's winner: the last {len(result.average.inputs)}")


if __name__ == "__main__":
    main()
