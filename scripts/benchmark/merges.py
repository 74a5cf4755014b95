"""Times merges into a base beside PEFT and mergekit."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import (
    TOOLS,
    Contender,
    Figure,
    ckavg,
    print_table,
    race,
    remove,
    run_once,
    touch_memory,
    warm,
    write_limit_plan,
)


@dataclass(frozen=True)
class Merge:
    inputs: list[str]
    flags: str = ""
    adapter: str = ""  # What PEFT merges.
    settings: str = ""  # Or else the method and the parameters in mergekit's file.


TWO = ["tuned-1", "tuned-2"]
SPARSE = "parameters: {weight: 1, density: 0.5, normalize: true}"
MERGES = {
    "adapter": Merge(["adapter-1"], adapter="adapter-1"),
    "adapters": Merge([f"adapter-{i}" for i in range(1, 6)], adapter="adapters-joined"),
    "slerp": Merge(TWO, "--method slerp", settings="slerp\nparameters: {t: 0.5}"),
    "model-stock": Merge([*TWO, "tuned-3"], "--method model-stock", settings="model_stock"),
    "ties": Merge(TWO, "--method ties --density 0.5", settings=f"ties\n{SPARSE}"),
    "dare": Merge(TWO, "--method dare-ties --density 0.5", settings=f"dare_ties\n{SPARSE}"),
}
Script = Callable[..., list[str | Path]]


def limit_for(folder: Path, models: list[str], threads: int) -> Contender:
    """Reads each whole model once, and writes one."""
    shards = sorted((folder / "base").glob("*.safetensors"))
    runs = [
        (shard.stat().st_size, shard.name, [(f"{model}/{shard.name}", 0) for model in models])
        for shard in shards
    ]
    (folder / "runs.json").write_text(json.dumps(runs))
    plan = write_limit_plan(folder / "runs.json", folder / "out-limit")
    return Contender(
        "limit", [TOOLS / "limit", plan, str(threads)], folder / "out-limit", is_limit=True
    )


def peer_for(name: str, folder: Path, script: Script) -> Contender:
    merge, output = MERGES[name], folder / f"out-{name}"
    if merge.adapter:
        return Contender(
            "PEFT", script("peft", output, folder / "base", folder / merge.adapter), output
        )
    models = json.dumps([{"model": str(folder / model)} for model in merge.inputs])
    base = json.dumps(str(folder / (merge.inputs[0] if name == "slerp" else "base")))
    config = folder / "config.yml"
    config.write_text(
        f"merge_method: {merge.settings}\nbase_model: {base}\nmodels: {models}\ndtype: bfloat16\n"
    )
    mergekit = Path(script()[0]).with_name("mergekit-yaml")
    return Contender(
        "mergekit",
        [mergekit, config, output, "--no-copy-tokenizer", "--no-write-model-card"],
        output,
    )


def run_merge(
    name: str, folder: Path, script: Script, runs: int, threads: int, has_peer: bool, touch: int
) -> None:
    merge = MERGES[name]
    base = [] if name == "slerp" else ["base"]
    words: list[str | Path] = [folder / model for model in merge.inputs]
    words += [*merge.flags.split(), *(f"--base={folder / name}" for name in base)]
    ours = ckavg("ckavg --no-fsync", words, folder / "out-ckavg", threads)
    models = base if merge.adapter else base + merge.inputs

    def prepare() -> None:
        warm([folder / model for model in (*base, *merge.inputs)])
        touch_memory(touch)

    figures = race([limit_for(folder, models, threads), ours], runs, prepare)
    if has_peer:  # A peer may take minutes, so it runs once.
        peer = peer_for(name, folder, script)
        prepare()
        seconds, memory = run_once(peer)
        figures.append(
            Figure(peer.name, seconds, seconds, seconds, memory, seconds / figures[0].seconds)
        )
        run_once(ours)
        subprocess.run(script("compare", ours.output, peer.output), check=True)
        remove(peer.output)
        remove(ours.output)
    print_table(name, figures)
