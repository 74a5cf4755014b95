"""Where a run's checkpoints lie and what order they are in, for trainers that have no profile."""

import glob
import os
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import assert_same, load, save
from command import chosen, ckavg, codes, refused, snapshot
from layouts import write_speechbrain, write_zero


def net(n):
    return {"fc.weight": torch.arange(16.0).view(4, 4) + n, "fc.bias": torch.full((4,), float(n))}


def steps(*options, warnings=()):
    result = ckavg(*options, "-o", "out", "--dry-run")
    assert codes(result) == list(warnings), result["warnings"]
    return [item["step"] for item in result["inputs"]]


@pytest.mark.parametrize(
    "name",
    [
        "a/b/c/iter_{}.weights",
        "saves/{:06}/inner/deeper/net.pkl",
        "step{0}/net_{0}.pt",
        "FedAvg_round_{}.pt",
        "out/moving_average_epoch{}/state.bin",
        "epoch_2nd_{:05}.pth",
    ],
)
def test_the_checkpoints_are_found_wherever_they_are(name):
    for n in (8, 9, 10):
        save("run/" + name.format(n), net(n))
    zipfile.ZipFile("run/code.zip", "w").writestr("train.py", "pass")
    for _ in range(2):  # The first output must not hide the run.
        ckavg("run", "--last", 2, "-o", "run/result.pt", "--strict")
        assert_same(load("run/result.pt"), net(9.5))


def test_folders_of_different_runs_are_not_mixed():
    for n in (1, 2):
        save(f"run/adam/epoch_{n}.pt", net(n))
        save(f"run/sgd/epoch_{n + 2}.pt", net(n + 2))
        save(f"folds/fold{n}/epoch_{n}.pt", net(n))
    assert "'run/adam', 'run/sgd'" in refused("run", "--last", 2, "-o", "x", kind="selection")
    assert "2 series" in refused("folds", "--last", 2, "-o", "x", kind="selection")


def test_a_final_model_beside_the_folder_of_checkpoints():
    for n in (1, 2):
        save(f"run/checkpoints/epoch_{n}.pt", {"model": net(n), "epoch": n})
    save("run/final.pt", {"model": net(3), "epoch": 3})
    assert steps("run", "--last", 2) == [3, 2]


def write_trees(critic=True):
    for n in (1, 2, 3):
        folder = Path(f"run/step_{n}00")
        save(folder / f"nets/actor_{n}00.pt", {"net": net(n), "ema": net(n / 2)})
        save(folder / "progress.pt", {"seen": 64 * n, "val_loss": abs(n - 1.1)})
        save(folder / "state.pt", {"state": {0: {"m": torch.ones(4) * n}}, "param_groups": []})
        (folder / "settings.yaml").write_text("width: 4\n")
        if critic:
            save(folder / f"nets/critic_{n}00.pt", net(-n))


def test_a_folder_with_several_files_of_weights_is_one_checkpoint():
    write_trees()
    ckavg("run", "--last", 3, "-o", "out", "--strict")
    assert_same(load("out/nets/actor_300.pt"), {"net": net(2), "ema": net(1)})
    assert_same(load("out/nets/critic_300.pt"), net(-2))
    assert_same(load("out/state.pt"), load("run/step_300/state.pt"))
    assert ckavg("inspect", "out")["record"]["inputs"][0]["name"] == "step_300"
    ckavg("run/step_100", "run/step_300", "-o", "out", "--strict", "--drop-optimizer")
    assert set(snapshot("out")) == {"ckavg.json", "nets", "progress.pt", "settings.yaml"}
    assert steps("run", "--best", 2) == [100, 200]

    os.remove("run/step_300/nets/critic_300.pt")
    assert "weights-left-out" in codes(ckavg("run", "--last", 2, "-o", "out"))
    Path("run/step_300/nets/critic_300.pt").touch()
    assert "critic_300.pt" in refused("run", "--last", 2, "-o", "out", kind="corrupt")


def test_an_output_that_ends_in_a_slash_has_the_donors_whole_tree():
    write_trees(critic=False)
    assert steps("run", "--best", 2) == [100, 200]
    ckavg("run", "--last", 3, "-o", "bare.pt", "--strict")
    for inputs in ["run", "--last", 3], sorted(glob.glob("run/*/nets/*"), reverse=True):
        ckavg(*inputs, "-o", "out/", "--strict")
        assert set(snapshot("out")) == {"ckavg.json", *snapshot("run/step_300")}
        assert_same(load("out/nets/actor_300.pt"), load("bare.pt"))


def test_an_output_that_ends_in_a_slash_for_bare_files():
    paths = [save(f"run/epoch_{n}.pt", net(n)) for n in (1, 3)]
    Path("run/config.json").write_text("{}")
    ckavg(*paths, "-o", "out/")
    assert set(snapshot("out")) == {"ckavg.json", "config.json", "epoch_1.pt"}
    assert_same(load("out/epoch_1.pt"), net(2))
    ckavg(*paths, "-o", "out/", "--format", "safetensors")
    assert (
        load_file("out/model.safetensors")["fc.bias"][0] == 2
        and not Path("out/epoch_1.pt").exists()
    )


def test_a_run_is_never_taken_for_one_checkpoint():
    for names in ("best.pt", "last.pt"), ("1.pt", "2.pt"), ("epoch3.pt",):
        for name in names:
            save(f"run{len(names[0])}/{name}", net(1))
        assert "--last N" in refused(f"run{len(names[0])}", "-o", "x", kind="selection")


def test_a_glob_through_a_link():
    for n in (1, 2, 3):
        Path(f"run/{n}000/policy").mkdir(parents=True)
        save_file(net(n), f"run/{n}000/policy/model.safetensors")
    os.symlink("3000", "run/last")
    assert (
        steps(*glob.glob("run/*/policy"), "--last", 3)
        == steps("run", "--last", 3)
        == [3000, 2000, 1000]
    )


@pytest.mark.parametrize("store", [lambda n: {"q": 250 * n}, lambda n: {"q": {"r": n, "s": n * n}}])
def test_the_step_is_the_stored_number_that_rises_with_the_names(store):
    for n, name in enumerate(["run-1", "run-2", "run-3", "run"], 1):
        save(
            f"run/{name.replace('run', 'style')}.pt",
            {"model": net(n), "luck": [3, 5, 8, 1][n - 1], **store(n)},
        )
    assert chosen("run", "--last", 2, "--strict") == ["style.pt", "style-3.pt"]


def test_bounds_go_by_the_stored_step_if_the_names_cannot_be_meant():
    for n in range(1, 31):
        save(f"run/model-{n}.pt", {"model": net(n), "step": 10 * n})
    assert steps("run", "--last", 2, "--until", 200) == [200, 190]
    assert steps("run", "--last", 2, "--until", 5) == [5, 4]
    assert steps("run", "--since", 290) == [300, 290]
    assert steps("run", "--last", 2, "--until", 20, warnings=["uncertain-order"]) == [20, 10]


def test_spellings_are_one_series_only_if_their_steps_never_overlap():
    for n in range(1, 6):
        save(f"run/epoch-{n}{'_late' * (n > 2)}.pt", net(n))
    assert steps("run", "--last", 4) == [5, 4, 3, 2]
    save("run/epoch-3.pt", net(9))
    assert "2 series" in refused("run", "--last", 4, "-o", "x", kind="selection")


def test_the_same_numbers_with_other_weights_are_another_series():
    for n in (1, 2):
        for shift, name in enumerate(["epoch", "swa_epoch", "swa_model"]):
            save(f"run/{name}_{n}.pth", net(n + 10 * shift))
    assert "3 series" in refused("run", "--last", 2, "-o", "x", kind="selection")


def test_a_word_that_the_whole_run_has_does_not_mark_the_final_file():
    for n, name in enumerate(["epoch1", "epoch2", "final"], 1):
        save(f"run/bert_base_ema_{name}.pt", {"model": net(n), "epoch": n})
    assert steps("run", "--last", 2) == [3, 2]


def test_an_old_best_file_gives_a_warning():
    for name, n in ("best", 46), ("epoch49", 49), ("epoch50", 50):
        save(f"run/{name}.pt", {"model": net(n), "epoch": n})
    assert steps("run", "--last", 3) == [50, 49, 46]
    save("run/best.pt", {"model": net(2), "epoch": 2})
    assert steps("run", "--last", 3, warnings=["old-checkpoint"]) == [50, 49, 2]


def test_a_restart_shows_in_a_model_of_vectors():
    for seed, epochs in (0, 10), (1, 8):
        start = torch.randn(300, generator=torch.Generator().manual_seed(seed))
        for n in range(1, epochs + 1):
            save(f"run/epoch_{n}.pt", {"w": start + n / 100})
    assert "unrelated" in codes(ckavg("run", "--last", 4, "-o", "out.pt"))


def test_damaged_siblings_are_named():
    for n in (1, 2, 3):
        save(f"nested/step_{n}/a/net.pt", net(n))
        save(f"odd/net_{n}.odd", net(n))
        write_speechbrain(net(n), f"brain/CKPT+{n}")
        Path(f"brain/CKPT+{n}/CKPT.yaml").write_text(f"unixtime: {n}.5\n")
        Path(f"trainer/checkpoint-{n}").mkdir(parents=True)
        save_file(net(n), f"trainer/checkpoint-{n}/model.safetensors")
        Path(f"trainer/checkpoint-{n}/trainer_state.json").write_text(f'{{"global_step": {n}}}')
    os.truncate("brain/CKPT+3/model.ckpt", 500)
    Path("trainer/final").mkdir()
    Path("trainer/final/model.safetensors").write_bytes(
        snapshot("trainer/checkpoint-3/model.safetensors")[:-9]
    )
    for folder, name in ("brain", "CKPT+3"), ("trainer", "final"):
        assert name in refused(folder, "--last", 2, "-o", "x", kind="corrupt")

    os.remove("nested/step_3/a/net.pt")
    Path("odd/net_last.odd").touch()
    for folder in ("nested", "odd"):
        steps(folder, "--last", 2, warnings=["input-left-out"])
    save("nested/step_4/a/net.pt", net(4))
    save("nested/step_5/a/net.pt", net(5))
    assert steps("nested", "--last", 2) == [5, 4]


def test_deepspeeds_key_and_its_model_files():
    for n in (1, 3):
        write_zero(net(n), f"global_step{n}", 2)
    ckavg("global_step1", "global_step3", "--key", "module", "-o", "out.safetensors")
    assert load_file("out.safetensors")["fc.bias"][0] == 2
    files = sorted(glob.glob("global_step*/mp_rank_00_model_states.pt"))
    assert codes(ckavg(*files, "-o", "out.pt")) == ["master-weights"]
