"""Trains a tiny model, averages its last checkpoints with ckavg, and compares held-out losses."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 1))


def main(ckavg: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    teacher, model = network(8).requires_grad_(False), network(64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def loss_on(count: int, noise: float) -> torch.Tensor:
        inputs = 2 * torch.randn(count, 16)
        targets = 5 * teacher(inputs) + noise * torch.randn(count, 1)
        return nn.functional.mse_loss(model(inputs), targets)

    def held_out_loss(path: Path) -> float:
        model.load_state_dict(torch.load(path)["model"])
        torch.manual_seed(1)
        return float(loss_on(10_000, noise=0).detach())

    with tempfile.TemporaryDirectory() as folder:
        print("Training a tiny model for 20 epochs.", flush=True)
        for epoch in range(1, 21):
            for _ in range(150):
                optimizer.zero_grad()
                loss_on(32, noise=0.5).backward()
                optimizer.step()
            last = Path(folder, "run", f"checkpoint{epoch}.pt")
            last.parent.mkdir(exist_ok=True)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, last)

        arguments = ["run", "--last", "5", "-o", "average.pt"]
        print("\n$ ckavg", *arguments, flush=True)
        subprocess.run([ckavg, *arguments], cwd=folder, check=True)
        print(f"\nHeld-out loss of the last checkpoint: {held_out_loss(last):.4f}")
        print(
            f"Held-out loss of the average:         {held_out_loss(Path(folder, 'average.pt')):.4f}"
        )


if __name__ == "__main__":
    main(sys.argv[1])
