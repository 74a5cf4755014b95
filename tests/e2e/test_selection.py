"""Choosing from runs. The frameworks that CI installs have tests of their own, on real runs."""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

from checkpoints import fairseq_state, load, save
from command import chosen, ckavg, codes, fault_env, refused, run


def weights(value=0):
    return {"w": torch.full((2,), float(value))}


def trainer_run(**history):
    steps = [500, 1000, 1500, 2000]
    log = [{"step": s, **{k: v[i] for k, v in history.items()}} for i, s in enumerate(steps)]
    for i, step in enumerate(steps):
        os.makedirs(folder := f"run/checkpoint-{step}")
        save_file(weights(step), f"{folder}/model.safetensors")
        state = {"global_step": step, "log_history": log[: i + 1]}
        Path(folder, "trainer_state.json").write_text(json.dumps(state, indent=2))


def steps(*args):
    return [int(name.split("-")[1]) for name in chosen("run", *args)]


def test_epoch_and_update_files_are_merged_by_step():
    for name, updates in [
        ("_1_100", 100),
        ("1", 200),
        ("_2_300", 300),
        ("_last", 300),
        ("_best", 200),
    ]:
        save(f"run/checkpoint{name}.pt", fairseq_state(updates, updates))
    expected = ["checkpoint_2_300.pt", "checkpoint1.pt", "checkpoint_1_100.pt"]
    assert chosen("run", "--last", 3) == chosen(*Path("run").iterdir(), "--last", 3) == expected
    assert "there are 3" in refused("run", "--last", 4, "-o", "x", kind="selection")
    assert chosen("run", "--last", 4, "--allow-fewer") == expected

    save("run/checkpoint_last.pt", fairseq_state(0, 350))
    assert chosen("run", "--last", 2) == ["checkpoint_last.pt", "checkpoint_2_300.pt"]


def test_a_copy_counts_once_where_the_names_do_not_count_steps():
    for name, updates in [("net_1", 100), ("net_2", 200), ("checkpoint_last", 200)]:
        save(f"run/{name}.pt", fairseq_state(updates, updates))
    assert chosen("run", "--last", 2) == ["net_2.pt", "net_1.pt"]


def test_the_window():
    trainer_run(
        eval_loss=[3, 1, 2, float("nan")],
        eval_accuracy=[0.9, 0.1, 0.10001, 0.8],
        eval_zeta=[1, 2, 3, 4],
    )
    assert steps("--last", 3) == [2000, 1500, 1000]
    assert steps("--last", 2, "--until", 1999) == [1500, 1000]
    assert steps("--last", 2, "--until", "best") == [1000, 500]
    assert steps("--last", 2, "--min-gap", 501) == [2000, 1000]
    assert steps("--best", 3) == [1000, 1500, 500]
    assert steps("--best", 2, "--min-gap", 1000, "--metric", "accuracy") == [500, 2000]
    assert steps("--best", 1, "--metric", "zeta", "--maximize") == [2000]
    assert "--maximize" in refused("run", "--best", 1, "--metric", "zeta", "-o", "x", kind="usage")
    assert "eval_zeta" in refused(
        "run", "--best", 1, "--metric", "bleu", "-o", "x", kind="selection"
    )
    assert "no usable 'eval_loss': 'checkpoint-2000'" in run("run", "--best", 1, "-o", "x").stderr


def test_weighting_goes_by_age_and_the_best_is_the_donor():
    trainer_run(eval_loss=[2, 1, 3, 9])
    result = ckavg("run", "--best", 3, "--weighting", "ramp", "-o", "out")
    assert [(i["step"], round(6 * i["weight"])) for i in result["inputs"]] == [
        (1000, 2),
        (500, 1),
        (1500, 3),
    ]
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 1000


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf16"],
)
def test_json_as_people_save_it(resave):
    trainer_run(eval_loss=[3, 1, float("inf"), float("nan")])
    for path in Path("run").glob("*/trainer_state.json"):
        path.write_bytes(resave(path.read_text()))
    assert steps("--best", 2) == [1000, 500]


RUNS = {
    "translate": (
        ["checkpoint1_900.pt", "checkpoint1_1000.pt", "checkpoint1.pt", "checkpoint2_5.pt"],
        lambda i: {"model": weights(), "extra_state": {"tune_eval": {"loss": abs(i - 1)}}},
    ),
    "opennmt": (
        [f"my_model_step_{n}.pt" for n in (8, 9, 10, 100)],
        lambda i: {"model": weights(), "generator": weights(), "opt": argparse.Namespace()},
    ),
    "icefall": (
        ["epoch-9.pt", "checkpoint-150.pt", "epoch-10.pt", "checkpoint-250.pt"],
        lambda i: {"model": weights(), "model_avg": weights(), "batch_idx_train": 100 + 50 * i},
    ),
    "espnet2": ([f"{n}epoch.pth" for n in (1, 2, 10, 11)], lambda i: weights()),
    "espnet1": ([f"snapshot.ep.{n}" for n in (1, 2, 10, 11)], lambda i: {"model": weights()}),
    "lightning": (
        [f"epoch={n}-avg_loss={9 - n}.50.ckpt" for n in (0, 1, 2, 3)],
        lambda i: {"state_dict": weights(), "global_step": 10 * i},
    ),
    "other": ([f"net-{n}.bin" for n in (1, 2, 10, 11)], lambda i: weights()),
    "labelled": ([f"v2_iter{n}_loss{9 - n}.5.pt" for n in (1, 2, 3, 4)], lambda i: weights()),
}


def make_run(name):
    names, state = RUNS[name]
    for i, file in enumerate(names):
        save(f"run/{file}", state(i))
    return names


@pytest.mark.parametrize("name", RUNS)
def test_naming_schemes(name):
    names = make_run(name)
    assert chosen("run", "--last", 4) == names[::-1]


def test_stored_metrics():
    assert make_run("translate")[1:2] == chosen("run", "--best", 1)
    shutil.rmtree("run")

    make_run("espnet2")
    stats = {
        e: {"valid": {"acc": numpy.float64(acc), "loss": 1.0}}
        for e, acc in [(1, 0.1), (2, 0.9), (10, 0.5)]
    }
    save("run/checkpoint.pth", {"model": weights(), "reporter": {"stats": stats, "epoch": 11}})
    os.symlink("2epoch.pth", "run/valid.acc.best.pth")
    save("run/valid.acc.ave_2best.pth", weights())
    assert chosen("run", "--best", 2, "--metric", "acc") == ["2epoch.pth", "10epoch.pth"]
    shutil.rmtree("run")

    make_run("espnet1")
    Path("run/log").write_text(
        json.dumps([{"epoch": e, "validation/main/loss": abs(e - 9)} for e in (2, 10, 11)])
    )
    assert chosen("run", "--best", 1) == ["snapshot.ep.10"]


def test_strays_and_averages_are_passed_over():
    for epoch in (1, 2):
        save(f"run/checkpoint{epoch}.pt", fairseq_state(epoch, epoch))
    save("run/pretrained_v9.pt", weights())
    save("run/checkpoint.avg5.pt", fairseq_state(0, 9))
    Path("run/train3.log").write_text("text")
    ckavg("run", "--last", 2, "-o", "run/checkpoint99.pt")
    result = ckavg("run", "--last", 2, "-o", "out.pt")
    assert load("out.pt")["model"]["w"][0] == 1.5
    for name in ("pretrained_v9.pt", "checkpoint.avg5.pt", "train3.log", "checkpoint99.pt"):
        assert name in " ".join(result["notes"])


def test_a_half_written_checkpoint_is_not_passed_over():
    for epoch in (1, 2, 3):
        save(f"run/checkpoint{epoch}.pt", fairseq_state(epoch, epoch, val_loss=1.0))
    os.truncate("run/checkpoint2.pt", 100)
    for flags in (["--last", 2], ["--best", 1]):
        assert "checkpoint2.pt" in refused("run", *flags, "-o", "x", kind="corrupt")
    assert chosen("run", "--last", 1) == ["checkpoint3.pt"]


def test_two_series_are_an_error_that_a_pattern_settles():
    for name in ("a_step_1", "b_step_2", "a_step_3", "b_step_4"):
        save(f"run/{name}.pt", weights())
    message = refused("run", "--last", 2, "-o", "x", kind="selection")
    assert "a_step_1.pt" in message and "b_step_2.pt" in message
    assert chosen("run", "--last", 2, "--pattern", r"a_step_(\d+)\.pt") == [
        "a_step_3.pt",
        "a_step_1.pt",
    ]


def test_a_restarted_run_is_two_series():
    for epoch, updates in [(1, 300), (2, 600), (3, 450)]:
        save(f"run/checkpoint{epoch}.pt", fairseq_state(0, updates))
    assert "interleaved" in refused("run", "--last", 2, "-o", "x", kind="selection")


def test_inspecting_a_run():
    trainer_run(eval_loss=[3, 1, 2, 4])
    listed = ckavg("inspect", "run")["checkpoints"]
    assert [(c["step"], c["metrics"]) for c in listed][:2] == [
        (500, {"eval_loss": 3}),
        (1000, {"eval_loss": 1}),
    ]
    assert run("inspect", "run").stdout.splitlines()[2].split() == [
        "run/checkpoint-1000",
        "1000",
        "eval_loss",
        "1",
    ]


def last(count, *more):
    return ckavg("run", "--last", count, "-o", "out", "--dry-run", *more)


def test_scores_in_names_and_in_a_table_of_metrics():
    for epoch, acc in enumerate([0.5, 0.93, 0.7]):
        save(f"named/model_epoch{epoch}_acc{acc}.pth", weights(epoch))
        save(
            f"stored/{epoch}.pt", {"model": weights(epoch), "metrics": {"acc": numpy.float32(acc)}}
        )
    assert chosen("named", "--best", 2) == ["model_epoch1_acc0.93.pth", "model_epoch2_acc0.7.pth"]
    assert chosen("stored", "--best", 2) == ["1.pt", "2.pt"]


def test_a_negated_loss_is_maximised():
    for epoch, score in enumerate([-3.0, -1.0, -2.0]):
        save(f"run/{epoch}.pt", {"model": weights(epoch), "metrics": {"neg_log_loss": score}})
    assert chosen("run", "--best", 1, "--metric", "neg_log_loss") == ["1.pt"]


def test_a_log_that_is_cut_short_is_named():
    names = make_run("espnet1")
    Path("run/log").write_text('[{"epoch": 1, "validation/main/lo')
    assert "run/log" in refused("run", "--best", 1, "-o", "x", kind="corrupt")
    assert chosen("run", "--last", 1) == names[-1:]


def test_a_frameworks_ordinary_files_get_no_note():
    for name, batches in [("epoch-1", 100), ("epoch-2", 200), ("best-valid-loss", 200)]:
        save(f"run/{name}.pt", {"model": weights(batches), "batch_idx_train": batches})
    for rank in (0, 1):
        save(f"run/bad-model-first-warning-{rank}.pt", {"model": weights(), "batch_idx_train": 50})
    Path("run/events.out.tfevents.1700000000.host").write_text("events")
    result = last(2)
    assert (result["framework"], result["diagnostics"]) == ("icefall", [])
    assert [item["step"] for item in result["inputs"]] == [200, 100]


def test_fairseqs_shards_are_series():
    for updates, rank in [(100, 0), (100, 1), (200, 0), (200, 1)]:
        save(f"run/checkpoint_1_{updates}-shard{rank}.pt", fairseq_state(rank, updates))
    assert "several ranks" in refused("run", "--last", 2, "-o", "x", kind="selection")


def test_opennmts_weights_beside_its_pickles():
    for step in (100, 200):
        save(f"run/m_step_{step}.pt", {"vocab": {"src": ["a"]}, "opt": argparse.Namespace()})
        save_file(weights(step), f"run/m_step_{step}.safetensors")
    assert chosen("run", "--last", 2) == ["m_step_200.safetensors", "m_step_100.safetensors"]


def test_a_shorter_second_training_is_noticed_though_none_of_it_is_chosen():
    for seed, epochs in (0, 9), (1, 2):
        torch.manual_seed(seed)
        start = torch.randn(16, 16)
        for epoch in range(epochs):
            path = save(f"run/epoch{epoch}.pt", {"w": start + epoch / 100})
            os.utime(path, (0, 100 * seed + epoch))
        assert codes(last(2)) == (["two-trainings"] if seed else [])
    assert codes(last(2, "--until", 1)) == []


def test_inputs_from_different_folders_are_different_runs():
    paths = [
        save(f"{run}/step{step}.pt", {"model": weights(step), "val_loss": loss / step})
        for run, loss in (("a", 9), ("b", 1))
        for step in (1, 2)
    ]
    result = ckavg(*paths, "--best", 2, "-o", "out.pt")
    assert [item["path"] for item in result["inputs"]] == ["b/step2.pt", "b/step1.pt"]
    assert codes(result) == []
    assert codes(ckavg(*paths, "--last", 2, "-o", "out.pt")) == ["mixed-runs"]


def test_listed_files_take_their_steps_from_their_folders():
    paths = [save(f"run/step_{step}/model.pt", weights(step)) for step in (10, 11, 9)]
    result = ckavg(*paths, "--last", 2, "-o", "out.pt")
    assert ([item["step"] for item in result["inputs"]], codes(result)) == ([11, 10], [])


def test_the_last_five_of_five_thousand_open_few():
    os.mkdir("run")
    for step in range(1, 5001):
        save_file(weights(step), f"run/step_{step}.safetensors")
    # Choosing and then averaging each open the five. A thirtieth call would leave the mark.
    env = fault_env("errno:5", "open", at=30, mark=Path("mark").absolute())
    result = ckavg("run", "--last", 5, "-o", "out", "--dry-run", env=env)
    assert [item["step"] for item in result["inputs"]] == [5000, 4999, 4998, 4997, 4996]
    assert not Path("mark").exists()


def weights_of(value):
    return {"w": torch.full((2,), float(value))}


@pytest.mark.parametrize("table", ["step_or_epoch", "step_or_eoch"])
@pytest.mark.parametrize(("ranks_by", "best"), [("acc", (2, 3)), ("loss", (4, 1))])
def test_funasr(table, ranks_by, best):
    points = [(0, 20, 0.1, 2.0), (1, None, 0.9, 5.0), (1, 20, 0.8, 4.0), (2, None, 0.2, 1.0)]
    state = {f"val_acc_{table}": {}, f"val_loss_{table}": {}}
    for number, (epoch, step, accuracy, loss) in enumerate(points, 1):
        name = f"model.pt.ep{epoch}" + (f".{step}" if step else "")
        state[f"val_acc_{table}"][name], state[f"val_loss_{table}"][name] = accuracy, loss
        state.update(epoch=epoch, step=step, step_in_epoch=step, batch_total=20 * number)
        state.update(saved_ckpts={}, best_step_or_epoch="", avg_keep_nbest_models_type=ranks_by)
        for copy in (name, "model.pt", *(["model.pt.best"] if number == best[0] else [])):
            save(f"run/{copy}", {**state, "state_dict": weights_of(number)})
    save("run/model.pt.avg2", {"state_dict": weights_of(9)})
    for selection, numbers in [("--best", best), ("--last", (4, 3))]:
        result = ckavg("run", selection, 2, "-o", "out.pt")
        assert [item["step"] for item in result["inputs"]] == [20 * n for n in numbers]
        assert (result["framework"], codes(result)) == ("funasr", [])


@pytest.mark.parametrize("saved_as", [{}, {"newline": "\r\n", "encoding": "utf-8-sig"}])
def test_sockeye(saved_as):
    lines = []
    for number, (bleu, perplexity) in enumerate([(0.1, 7), (0.4, 9), (0.3, 8), (0.2, 6)], 1):
        save(f"run/params.{number:05}", weights_of(number))
        lines.append(f"{number}\tconverged=False\tperplexity-val={perplexity}\tbleu-val={bleu}\n")
    os.symlink("params.00002", "run/params.best")
    Path("run/metrics").write_text("".join(lines), **saved_as)
    assert chosen("run", "--best", 2, "--metric", "bleu") == ["params.00002", "params.00003"]
    assert chosen("run", "--best", 2, "--metric", "perplexity") == ["params.00004", "params.00001"]
    assert "bleu-val" in refused("run", "--best", 2, "-o", "out", kind="selection")
    result = ckavg("run", "--last", 2, "-o", "out")
    assert (load("out")["w"][0], result["framework"], codes(result)) == (3.5, "sockeye", [])

    Path("run/metrics").write_text("".join(lines * 2))
    assert "one line" in refused("run", "--best", 1, "--metric", "bleu", "-o", "x", kind="corrupt")
