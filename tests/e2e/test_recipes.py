"""The manual's examples that need no trainer. In each run, a weight's value is its number."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckavg
from checkpoints import fairseq_state, load, save
from formats import read_distributed, read_shards, write_shards
from layouts import (
    read_nemo,
    read_npz,
    read_verl,
    read_zero,
    write_megatron_rank,
    write_nemo,
    write_npz,
    write_verl,
    write_zero,
)
from manual import follow, write_script

NUMBERS = range(1, 8)
# The best five are 2 to 6, whose mean is 4. The newest five have a mean of 5.
SCORES = dict(zip(NUMBERS, (0.1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.2)))


def full(number):
    return {"w": torch.full((2, 2), float(number))}


def value_of(weights):
    (value,) = weights["w"].unique().tolist()
    return pytest.approx(value)


def write_run(folder, numbers, step=1):
    for number in numbers:
        save(f"{folder}/checkpoint{number}.pt", fairseq_state(number, number * step))


def write_scorer(peak):
    """./score.sh, which likes best a weight of `peak`."""
    program = f"import ckavg, sys; print(-abs(ckavg.load(sys.argv[1])['w'].mean() - {peak}))"
    write_script("score.sh", f'exec "{sys.executable}" -c "{program}" "$1"')


def test_a_first_average():
    write_run("run", range(1, 6))
    follow("docs/basics.md", "A first average")
    assert value_of(load("average.pt")["model"]) == 4


def test_ones_own_loop():
    def train_one_epoch(model):
        model["w"].data += 1

    model = torch.nn.ParameterDict({"w": torch.zeros(2)})
    follow("docs/start.md", "Your own loop", model=model, train_one_epoch=train_one_epoch)
    assert value_of(model) == 8 and value_of(load("average.pt")["model"]) == 8


def test_the_python_package():
    write_run("run", range(1, 6))
    model = torch.nn.ParameterDict({"w": torch.zeros(2)})
    assert follow("docs/python.md", "The Python package", model=model)["arrays"]["w"][0] == 4
    assert value_of(model) == 4


def test_more_trainers():
    funasr = {"saved_ckpts": {}, "best_step_or_epoch": ""}
    funasr["val_acc_step_or_epoch"] = {f"model.pt.ep{n}": SCORES[n] for n in NUMBERS}
    stats = {n: {"valid": {"acc": SCORES[n]}} for n in NUMBERS}
    save("espnet/exp/checkpoint.pth", {"model": full(7), "reporter": {"stats": stats, "epoch": 7}})
    Path("marian/model").mkdir(parents=True)
    marian_log = sockeye_log = ""
    for n, score in SCORES.items():
        save(f"espnet/exp/{n}epoch.pth", full(n))
        icefall = {"model": full(n), "model_avg": full((n + 1) / 2), "batch_idx_train": n}
        icefall["average_period"] = 1
        save(f"zipformer/exp/epoch-{n}.pt", icefall)
        save(f"wenet/exp/epoch_{n}.pt", full(n))
        notes = f"epoch: {n}\nstep: {n}\nloss_dict:\n  loss: {1 - score}\n"
        Path(f"wenet/exp/epoch_{n}.yaml").write_text(notes)
        state = {**funasr, "epoch": n, "batch_total": n, "state_dict": full(n)}
        save(f"funasr/outputs/model.pt.ep{n}", state)
        save(f"sockeye/model/params.{n:05}", full(n))
        sockeye_log += f"{n}\tbleu-val={score}\n"
        settings = {"special:model.yml": torch.zeros(2, dtype=torch.int8)}
        write_npz({**full(n), **settings}, f"marian/model/model.iter{n}.npz")
        marian_log += f"[2024-05-01 12:00:00] [valid] Ep. 1 : Up. {n} : bleu : {score} : new best\n"
        save(f"onmt/run/model_step_{n}.pt", {"model": full(n), "generator": full(-n), "opt": None})
        save(f"experiments/x4/models/net_g_{n}.pth", {"params": full(n), "params_ema": full(-n)})
    Path("sockeye/model/metrics").write_text(sockeye_log)
    Path("marian/model/valid.log").write_text(marian_log)

    follow("docs/frameworks.md", "More trainers")
    by_score = [*map(load, ["espnet.pth", "wenet/exp/avg_5.pt", "params.average"])]
    by_score += [load("model.pt.avg5")["state_dict"], read_npz("marian.npz")]
    assert [value_of(weights) for weights in by_score] == [4] * 5
    for path, expected in {
        "icefall.pt": {"model": 5},
        "icefall-plain.pt": {"model": 5},
        "onmt.pt": {"model": 5, "generator": -5},
        "net_g_average.pth": {"params": 5, "params_ema": -5},
    }.items():
        assert {key: value_of(load(path)[key]) for key in expected} == expected


def test_numpy():
    write_npz(full(1), "a.npz")
    write_npz(full(4), "b.npz")
    follow("docs/frameworks.md", "NumPy")
    assert value_of(read_npz("average.npz")) == 2.5


def test_a_soup_of_seeds():
    for seed, best in enumerate((2, 4, 9), 1):
        save(f"seed{seed}/epoch1.pt", {"model": full(best), "val_acc": 0.9})
        save(f"seed{seed}/epoch2.pt", {"model": full(0), "val_acc": 0.1})
    write_scorer(3.2)
    follow("docs/methods.md", "A soup of seeds")
    assert [value_of(load(name)["model"]) for name in ("soup", "greedy")] == [5, 3]


def test_task_arithmetic():
    for name, number in {"task-a": 2, "task-b": 6, "base": 1}.items():
        write_shards(full(number), name, 1)
    save("early.pt", full(1))
    save("late.pt", full(3))
    follow("docs/methods.md", "Task arithmetic")
    assert value_of(read_shards("merged")) == 1 + 0.4 * (1 + 5)
    assert value_of(load("extrapolated.pt")) == 3 + 0.3 * 2


def test_judging_a_run_midway():
    write_run("run", range(1, 6), step=10_000)
    write_script("evaluate.sh", 'echo "$1" >> evaluated')
    Path("evaluated").touch()
    follow("docs/methods.md", "Judging a run midway", until=lambda: "50000" in evaluated()[-1])
    assert value_of(load("decayed")["model"]) == 4 * 0.5**0.5 + 5 * (1 - 0.5**0.5)
    assert 4.7 < load("smoothed")["model"]["w"][0] < 5
    expected = 0.9**4 + sum(0.1 * 0.9 ** (5 - n) * n for n in range(2, 6))
    assert value_of(load(evaluated()[-1])["model"]) == expected


def evaluated():
    return ["", *Path("evaluated").read_text().splitlines()]


def test_batch_norm():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    for step in range(5):
        model[0].bias.data += 1
        save(f"run/step{step}.pt", model.state_dict())
    loader = list(torch.randn(300, 4, 2))
    expected = model[0](torch.cat(loader[:200])).mean(0) - 2
    follow("docs/methods.md", "Batch norm", ckavg=ckavg, torch=torch, model=model, loader=loader)
    torch.testing.assert_close(load("average.pt")["1.running_mean"], expected)


def test_a_search_from_python():
    write_run("checkpoints", range(1, 6))
    model = torch.nn.ParameterDict({"w": torch.zeros(2)})
    scorers = {
        "loss_of_file": lambda path: abs(load(path)["model"]["w"][0] - 3),
        "loss_of_model": lambda model: abs(model["w"][0] - 4),
    }
    result = follow("docs/search.md", "From Python", ckavg=ckavg, model=model, **scorers)["result"]
    assert (result.score, result.gain, value_of(model)) == (0, 1, 4)


def test_the_ring_and_watch():
    write_run("run", [7])
    follow("docs/training-loops.md", "From any other language")
    assert value_of(load("run/averaged_checkpoint7_None.pt")["model"]) == 7

    write_run("checkpoints", NUMBERS)
    write_script("evaluate.sh", 'echo "$1" >> evaluated')
    Path("evaluated").touch()
    follow("docs/training-loops.md", "Beside a trainer", until=lambda: "7" in evaluated()[-1])
    assert value_of(load(evaluated()[-1])["model"]) == 5


def test_the_same_layout_or_whole_tensors():
    for n in NUMBERS:
        write_zero(full(n), f"run/global_step{n}", 3)
    follow("docs/large-trainers.md", "DeepSpeed, FSDP, Megatron, NeMo and verl")
    assert [value_of(read_zero("average")), value_of(read_shards("weights"))] == [5, 5]


def test_megatron():
    for n in range(1, 6):
        write_megatron_rank(full(n), f"run/iter_{1000 * n:07}")
    follow("docs/large-trainers.md", "Megatron and NeMo")
    step = int(Path("average/latest_checkpointed_iteration.txt").read_text())
    assert value_of(load(f"average/iter_{step:07}/mp_rank_00/model_optim_rng.pt")["model"]) == 3


def test_nemo():
    for n, score in SCORES.items():
        state = {"state_dict": full(n), "epoch": n, "pytorch-lightning_version": "2"}
        save(f"checkpoints/Model--val_wer={1 - score:.2f}-epoch={n}.ckpt", state)
    write_nemo(full(7), "checkpoints/Model.nemo")
    follow("docs/large-trainers.md", "NeMo's archives")
    assert value_of(read_nemo("average.nemo")) == 4


def test_verl():
    for n in range(1, 6):
        write_verl(full(n), f"run/global_step_{100 * n}")
    follow("docs/large-trainers.md", "verl")
    assert value_of(read_verl("average/global_step_500")) == 3


@pytest.fixture
def pretraining(in_scratch_folder):
    for n in range(1, 12):
        dcp.save({"model": full(n)}, checkpoint_id=f"outputs/checkpoint/step-{n}")
    yield
    assert value_of(read_distributed("average")["model"]) == 6.5


def test_pretraining(pretraining):
    follow("docs/distributed.md", "Pre-training scale")
    assert value_of(read_shards("weights")) == 6.5


def test_torchrun(pretraining, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HEAD", f"127.0.0.1:{probe.getsockname()[1]}")
    monkeypatch.setenv("MACHINES", "1")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    follow("docs/distributed.md", "torchrun")


def test_slurm(pretraining, monkeypatch):
    """sbatch is a stand-in, which runs each job at once."""
    write_script(
        "sbatch",
        """case $2 in --array) tasks=$(seq "${3%-*}" "${3#*-}") ;; *) tasks=0 ;; esac
        for job; do :; done
        for task in $tasks; do SLURM_ARRAY_TASK_ID=$task sh -c "$job" >&2 || exit; done
        echo 42""",
    )
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    follow("docs/distributed.md", "Slurm")
    assert len(json.loads(Path("plan.json").read_text())["inputs"]) == 10
