import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import fairseq_state, load, save
from command import (
    CKAVG,
    ROOT,
    WRITES,
    ckavg,
    codes,
    fault_env,
    refused,
    run,
    snapshot,
    with_each_fault,
)


def checkpoint(step, value=None, folder="run"):
    state = fairseq_state(step if value is None else value, step)
    return save(f"{folder}/checkpoint1_{step}.pt", state)


def flags(step, *more, folder="run", window=3):
    return ["--save-dir", folder, "--window", window, "--epoch", 1, "--offset", step, *more]


def ring(step, *more, value=None, **options):
    return ckavg("ring", checkpoint(step, value), *flags(step, *more, **options))


def value_of(result):
    return load(result["output"])["model"]["w"][0].item()


def steps(pattern, folder="run"):
    return sorted(int(path.stem.split("_")[-1]) for path in Path(folder).glob(pattern))


PRUNING = ["--max-checkpoints-kept", 2, "--prune-inputs"]


def test_the_window_grows_and_then_slides():
    results = [ring(step) for step in range(1, 6)]
    assert [value_of(result) for result in results] == [1, 1.5, 2, 3, 4]
    assert results[-1]["output"] == "run/averaged_checkpoint1_5.pt"
    assert load(results[-1]["output"])["optimizer_history"] == [{"num_updates": 5}]
    assert steps("averaged*") == steps("checkpoint*") == [1, 2, 3, 4, 5]


def test_the_end_of_an_epoch_comes_after_its_batches():
    ring(7)
    done = run("ring", checkpoint(9), *flags("None"))
    assert done.stdout == "run/averaged_checkpoint1_None.pt\n"
    assert load(done.stdout.strip())["model"]["w"][0] == 8


@pytest.mark.parametrize(
    ("more", "averages", "inputs"),
    [
        (["--max-checkpoints-kept", 2], [5, 6], [1, 2, 3, 4, 5, 6]),
        (PRUNING, [5, 6], [4, 5, 6]),
        (["--max-checkpoints-kept", 4, "--prune-inputs"], [3, 4, 5, 6], [3, 4, 5, 6]),
        (["--prune-inputs"], [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_what_is_kept(more, averages, inputs):
    for step in range(1, 7):
        ring(step, *more)
    assert (steps("averaged*"), steps("checkpoint*")) == (averages, inputs)


@pytest.mark.parametrize(
    "more", [["--max-checkpoints-kept", 0], ["--window", 0], ["--offset", "x"]]
)
def test_wrong_counts(more):
    refused("ring", checkpoint(1), *flags(1, *more), kind="usage")


def test_only_recorded_files_are_deleted():
    save("run/averaged_checkpoint1_0.pt", {})
    checkpoint(0)
    for step in (1, 2, 3):
        ring(step, *PRUNING, window=1)
    checkpoint(2, value=99)  # No longer the file that the ring recorded.
    assert "not deleted" in ring(4, *PRUNING, window=1)["warnings"][0]
    assert (steps("averaged*"), steps("checkpoint*")) == ([0, 3, 4], [0, 2, 3, 4])


def test_a_path_that_is_reused_is_not_deleted():
    for step in (1, 2, 3):
        path = save("run/last.pt", fairseq_state(step, step))
        result = ckavg(
            "ring", path, *flags(step, "--max-checkpoints-kept", 1, "--prune-inputs", window=1)
        )
        assert value_of(result) == step and Path(path).exists()


def test_a_resumed_run_leaves_the_later_checkpoints_out():
    for step in (10, 20, 30, 40):
        ring(step)
    refused("ring", checkpoint(25, 3), *flags(25, "--strict"), kind="strict")
    result = ring(25, value=3)
    assert (value_of(result), codes(result)) == (11, ["resumed"])
    assert all(
        f"'{kind}1_40.pt'" in result["warnings"][0]
        for kind in ("checkpoint", "averaged_checkpoint")
    )
    result = ring(45, value=4)
    assert (value_of(result), codes(result)) == (9, [])


@pytest.mark.parametrize(
    "touch",
    [os.utime, lambda path: save(path, {"model": load(path)["model"]})],
    ids=["touched", "stripped"],
)
def test_only_new_weights_mean_a_resume(touch):
    for step in (1, 2, 3):
        ring(step)
    touch("run/checkpoint1_2.pt")
    assert ckavg("ring", "run/checkpoint1_2.pt", *flags(2))["warnings"] == []
    result = ring(4)
    assert (value_of(result), result["warnings"]) == (3, [])


def test_a_restart_spares_the_finished_run():
    for step in range(1, 7):
        ring(step, *PRUNING)
    finished = {name: data for name, data in snapshot("run").items() if name.endswith(".pt")}
    assert codes(ring(1, *PRUNING, value=101)) == ["restarted"]
    ring(2, *PRUNING, value=102)
    result = ring(3, *PRUNING, value=103)
    assert (value_of(result), codes(result)) == (102, [])
    assert finished.items() <= snapshot("run").items()

    ring(4, *PRUNING, value=104)
    assert codes(ring(5, *PRUNING, value=105)) == ["set-aside"]
    assert snapshot("run/averaged_checkpoint1_5.kept-1.pt") == finished["averaged_checkpoint1_5.pt"]


def matrix(seed, step):
    torch.manual_seed(seed)
    return {"model": {"w": torch.randn(16, 16) + step / 100}}


def test_a_restart_that_first_saves_later_is_known_by_its_weights():
    for step in (10, 20, 30):
        ckavg(
            "ring",
            save(f"run/step{step}.pt", matrix(1, step)),
            *flags(step, "--max-checkpoints-kept", 1),
        )
    result = ckavg(
        "ring", save("run/step15.pt", matrix(2, 15)), *flags(15, "--max-checkpoints-kept", 1)
    )
    assert codes(result) == ["restarted", "unrelated"] and steps("averaged*") == [15, 30]


@pytest.mark.parametrize(
    ("name", "state", "step"),
    [
        ("a/gen_2.pt", {"model": {"other": torch.ones(2)}}, 1),
        ("a/ema_1.pt", matrix(1, 2), 1),
        ("b/gen_1.pt", matrix(2, 1), 1),
        ("a/critic_2.pt", matrix(2, 2), 2),
    ],
    ids=["tensors", "names", "folders", "weights"],
)
def test_two_models_in_one_ring_are_refused(name, state, step):
    ckavg("ring", save("a/gen_1.pt", matrix(1, 1)), *flags(1, *PRUNING))
    assert "--save-dir" in refused(
        "ring", save(name, state), *flags(step, *PRUNING), kind="mismatch"
    )


def test_a_run_may_move_to_a_new_folder_but_two_may_not_take_turns():
    for folder, step, expected in [("v0", 1, []), ("v0", 2, []), ("v1", 2, ["resumed"])]:
        path = save(f"{folder}/step{step}.pt", matrix(1, step + int(folder[1])))
        assert codes(ckavg("ring", path, *flags(step))) == expected
    assert "take turns" in refused(
        "ring", save("v0/step3.pt", matrix(1, 9)), *flags(3), kind="mismatch"
    )


def test_a_last_link_counts_as_its_target_and_a_linked_checkpoint_stays():
    for step in range(1, 7):
        for name in ("last", "best")[: 2 if step == 1 else 1]:
            Path(f"run/{name}.pt").unlink(missing_ok=True)
            os.symlink(Path(checkpoint(step)).name, f"run/{name}.pt")
        result = ckavg("ring", "run/last.pt", *flags(step, *PRUNING))
    assert (value_of(result), result["warnings"]) == (5, [])
    assert steps("checkpoint*") == [1, 4, 5, 6]
    os.remove("run/best.pt")
    ring(7, *PRUNING)
    assert steps("checkpoint*") == [5, 6, 7]


def test_a_copy_of_a_checkpoint_counts_once():
    ring(1), ring(2)
    result = ckavg("ring", shutil.copy("run/checkpoint1_2.pt", "run/best.pt"), *flags(2))
    assert (value_of(result), result["warnings"]) == (1.5, [])


def test_a_window_that_cannot_fill_warns_once_training_is_past_it():
    results = [
        ckavg("ring", save("run/last.pt", fairseq_state(n, n)), *flags(n)) for n in (1, 2, 3, 4)
    ]
    assert [codes(result) for result in results] == [[], [], *[["window-not-full"]] * 2]


@pytest.mark.parametrize("victim", ["checkpoint1_1", "averaged_checkpoint1_2"])
def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(victim):
    def step(number):
        os.makedirs("run", exist_ok=True)
        save_file(
            {"w": torch.full((2**20,), float(number))},
            path := f"run/checkpoint1_{number}.safetensors",
        )
        return ckavg("ring", path, *flags(number, *PRUNING))

    step(1), step(2), step(3)
    times = os.stat(path := f"run/{victim}.safetensors")
    with open(path, "r+b") as file:
        file.seek(100_000)
        file.write(b"!")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert codes(step(4)) == ["not-deleted"] and os.path.exists(path)


def test_an_average_that_was_fine_tuned_is_set_aside_by_a_repeated_step():
    ring(1)
    save("run/averaged_checkpoint1_1.pt", fairseq_state(42, 1))
    refused("ring", "run/checkpoint1_1.pt", *flags(1, "--strict"), kind="strict")
    result = ckavg("ring", "run/checkpoint1_1.pt", *flags(1))
    assert (value_of(result), codes(result)) == (1, ["set-aside"])
    assert value_of({"output": "run/averaged_checkpoint1_1.kept-1.pt"}) == 42


@pytest.mark.parametrize("copied", [["out"], ["out", "run"]])
def test_a_copy_prunes_its_own_and_nothing_of_the_originals(copied):
    for step in (1, 2, 3):
        ckavg("ring", checkpoint(step, folder="a/run"), *flags(step, *PRUNING, folder="a/out"))
    original = snapshot("a")
    for name in copied:
        shutil.copytree(f"a/{name}", f"b/{name}", copy_function=shutil.copy)
    for step in (4, 5, 6):
        result = ckavg(
            "ring", checkpoint(step, folder="b/run"), *flags(step, *PRUNING, folder="b/out")
        )
        assert (value_of(result), result["warnings"]) == (step - 1, [])
    assert snapshot("a") == original
    assert (steps("checkpoint*", "b/run"), steps("averaged*", "b/out")) == ([4, 5, 6], [5, 6])


@pytest.mark.parametrize("moved", ["everything", "averages"])
def test_a_moved_folder(moved):
    for step in (1, 2):
        ckavg("ring", checkpoint(step, folder="a/run"), *flags(step, *PRUNING, folder="a/out"))
    os.mkdir("b")
    for name in ("run", "out") if moved == "everything" else ("out",):
        shutil.copytree(f"a/{name}", f"b/{name}", copy_function=shutil.copy)
        shutil.rmtree(f"a/{name}")
    result = ckavg("ring", checkpoint(3), *flags(3, *PRUNING, folder="b/out"))
    assert value_of(result) == 2 and steps("averaged*", "b/out") == [2, 3]


@pytest.mark.parametrize(
    "env", [{}, {**fault_env(""), "FAULT_NO_LOCKS": "1"}], ids=["locks", "none"]
)
def test_callers_at_once(env):
    commands = [[CKAVG, "ring", checkpoint(n), *map(str, flags(n, window=9))] for n in range(1, 9)]
    processes = [
        subprocess.Popen(command, env={**os.environ, **env}) for command in reversed(commands)
    ]
    assert [process.wait() for process in processes] == [0] * 8
    assert value_of(ring(9, window=9)) == 5


@pytest.mark.parametrize("spoil", [os.remove, lambda path: Path(path).write_text("spoilt")])
def test_a_lost_checkpoint_is_left_out_with_a_warning(spoil):
    ring(1), ring(2)
    spoil("run/checkpoint1_2.pt")
    result = ring(3)
    assert value_of(result) == 2 and "checkpoint1_2.pt" in result["warnings"][0]


def test_a_failed_step_leaves_the_ring_as_it_was():
    ring(1)
    bad = Path(checkpoint(2, value=1234.5))
    bad.write_bytes(bad.read_bytes().replace(b"\x00\x50\x9a\x44", b"\x00\x50\x9a\x45"))
    refused("ring", bad, *flags(2), kind="corrupt")
    result = ring(3)
    assert (value_of(result), result["warnings"]) == (2, [])

    # Killed before the damage showed, so the file was recorded.
    killed = run("ring", bad, *flags(4), env=fault_env("signal:9", "fallocate", at=2))
    assert killed.returncode == -9
    result = ring(5)
    assert value_of(result) == 3 and "damaged" in result["warnings"][0]


@pytest.mark.parametrize("retry", [True, False], ids=["retried", "passed_over"])
@pytest.mark.parametrize("fault", ["signal:9", "errno:5"], ids=["killed", "failed"])
@pytest.mark.heavy
def test_a_fault_at_each_step_loses_nothing(fault, retry):
    for step in (1, 2, 3):
        ring(step, *PRUNING)
    checkpoint(4)
    shutil.copytree("run", "start")

    def restore():
        shutil.rmtree("run")
        shutil.copytree("start", "run")

    command = ["ring", "run/checkpoint1_4.pt", *flags(4, *PRUNING)]
    for _ in with_each_fault(command, fault, WRITES, restore):
        averages = steps("averaged*")
        assert averages in ([2, 3], [2, 3, 4], [3, 4])
        assert [value_of({"output": f"run/averaged_checkpoint1_{n}.pt"}) for n in averages] == [
            {2: 1.5, 3: 2, 4: 3}[n] for n in averages
        ]
        assert steps("checkpoint*") in ([1, 2, 3, 4], [2, 3, 4] if 4 in averages else None)
        if retry:
            assert value_of(ckavg(*command)) == 3
        for step in (5, 6, 7):
            result = ring(step, *PRUNING)
        assert value_of(result) == 6 and steps("averaged*") == [6, 7]
        # A checkpoint whose step never got as far as recording it is not the ring's to delete.
        assert steps("checkpoint*") in ([5, 6, 7], None if retry else [4, 5, 6, 7])
        assert not list(Path("run").glob(".ckavg-staging-*"))


@pytest.mark.heavy
def test_a_kill_while_pruning_another_folder_leaves_nothing_hidden_there():
    def step(number):
        return ["ring", checkpoint(number), *flags(number, *PRUNING, folder="out", window=2)]

    def restore():
        shutil.rmtree("out", ignore_errors=True), shutil.rmtree("run", ignore_errors=True)
        ckavg(*step(1)), ckavg(*step(2)), checkpoint(3)

    for _ in with_each_fault(step(3), "signal:9", "rmdir,rename", restore):
        ckavg(*step(4)), ckavg(*step(5))
        assert set(os.listdir("run")) - {"checkpoint1_3.pt"} == {
            "checkpoint1_4.pt",
            "checkpoint1_5.pt",
        }


def test_a_state_of_version_1_opens():
    shutil.copytree(ROOT / "tests/fixtures/ring-v1", "run")
    assert value_of(ring(3, *PRUNING)) == 2 and steps("averaged*") == [2, 3]


@pytest.mark.parametrize(
    ("text", "kind"), [("{", "corrupt"), (json.dumps({"version": 3}), "unsupported")]
)
def test_a_state_that_cannot_be_read_is_left_alone(text, kind):
    ring(1)
    Path("run/ckavg-ring.json").write_text(text)
    assert "ckavg-ring.json" in refused("ring", checkpoint(2), *flags(2), kind=kind)


def test_selection_and_weighting_apply():
    for step in (1, 2, 3, 4):
        checkpoint(step)
    result = ckavg(
        "ring", "run", "--last", 2, *flags(4, "--weighting", "ema:0.25", "--format", "safetensors")
    )
    assert [(item["step"], item["weight"]) for item in result["inputs"]] == [(4, 0.8), (3, 0.2)]
    assert result["output"].endswith("1_4.safetensors")
