"""Checkpoints of several parts: DeepSpeed's, FSDP's, Megatron's and verl's."""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from checkpoints import assert_mean, assert_same, load, save, sequential_mean
from command import chosen, ckavg, codes, refused, snapshot
from formats import read_distributed
from layouts import (
    read_verl,
    read_zero,
    write_fsdp,
    write_megatron_rank,
    write_safetensors_ranks,
    write_verl,
    write_zero,
)


def model(step):
    """With shapes that no rank's share fits evenly. The largest takes several chunks."""
    shapes = {"big": (301, 499), "cube": (3, 5, 7), "bias": (5,), "one": (1,), "scalar": ()}
    base, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(step)
    return {
        name: torch.randn(shape, generator=base) + torch.randn(shape, generator=own) / 100
        for name, shape in shapes.items()
    }


NEWEST_FIRST = [model(3), model(2), model(1)]


def zero_run(stage, ranks=(2, 2, 2)):
    for step, count in enumerate(ranks, 1):
        write_zero(
            model(step), f"run/global_step{step}", stage, count, global_steps=step, loss=step % 3
        )
    Path("run/latest").write_text("global_step3")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("ranks", [(2, 2, 2), (1, 7, 3), (4, 2, 1), (3, 2, 70)])
def test_zero_at_any_world_sizes(stage, ranks):
    zero_run(stage, ranks)
    before = snapshot("run")
    result = ckavg("run", "--last", 3, "-o", "out")
    assert (result["framework"], result["diagnostics"]) == ("deepspeed", [])
    assert_mean(read_zero("out"), NEWEST_FIRST)
    moments = [
        load(f"{folder}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
        for folder in ("out", "run/global_step3")
    ]
    assert_same(*(state["base_optimizer_state"] for state in moments))
    assert not codes(ckavg("run", "--last", 3, "-o", "out.safetensors"))
    assert_mean(load_file("out.safetensors"), NEWEST_FIRST)
    assert snapshot("run") == before


@pytest.mark.parametrize("stage", [2, 3])
def test_an_excluded_tensor_stays_the_donors_within_the_flat_masters(stage):
    zero_run(stage)
    assert not codes(ckavg("run", "--last", 3, "--exclude", "cube", "-o", "out"))
    found = read_zero("out")
    assert_same(found["cube"], model(3)["cube"])
    assert_same(found["bias"], sequential_mean([m["bias"] for m in NEWEST_FIRST]))


def test_deepspeeds_scores_and_its_latest():
    zero_run(2)
    assert chosen("run", "--best", 2) == ["global_step3", "global_step1"]
    Path("run/latest").write_bytes(b"\xef\xbb\xbfglobal_step2\r\n")
    result = ckavg("run", "--last", 1, "-o", "out")
    assert (result["inputs"][0]["step"], codes(result)) == (2, ["two-trainings"])


@pytest.mark.parametrize(
    ("stage", "name", "rank"),
    [
        (2, "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", 2),
        (2, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", 0),
        (3, "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", 1),
        (3, "zero_pp_rank_2_mp_rank_00_model_states.pt", 2),
    ],
)
def test_a_missing_rank_of_zero_is_named(stage, name, rank):
    zero_run(stage, (3, 3, 3))
    os.remove(f"run/global_step2/{name}")
    message = refused("run", "--last", 3, "-o", "out", kind="corrupt")
    assert f"lacks rank {rank}" in message and name in message


def test_files_of_two_saves_in_one_tag_are_refused():
    write_zero(model(1), "one", 3, ranks=3)
    write_zero(model(1), "one", 3, ranks=2)
    assert "earlier save" in refused("one", "-o", "out", kind="corrupt")
    write_zero(model(1), "two", 3)
    write_zero({"w": torch.ones(8)}, "other", 3)
    shutil.copy("other/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", "two")
    assert "fewer elements" in refused("two", "-o", "out", kind="corrupt")


def test_dropping_zeros_optimizer():
    zero_run(2)
    ckavg("run", "--last", 3, "--drop-optimizer", "-o", "out")
    assert sorted(os.listdir("out")) == ["ckavg.json", "latest", "mp_rank_00_model_states.pt"]
    ckavg("out", "-o", "again.safetensors")
    mean = sequential_mean([m["big"] for m in NEWEST_FIRST]).bfloat16()
    assert_same(load_file("again.safetensors")["big"], mean)
    write_zero(model(1), "stage3", 3)
    assert "safetensors" in refused("stage3", "--drop-optimizer", "-o", "x", kind="unsupported")


def trainer_run(write):
    for step in (1, 2, 3):
        folder = Path(f"run/checkpoint-{step}")
        write(folder, step)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        (folder / "config.json").write_text('{"dtype": "float32"}')


def with_zero(folder, step):
    write_zero(model(step), folder / f"global_step{step}", 2)
    (folder / "latest").write_text(f"global_step{step}")
    save_file(model(step), folder / "model.safetensors")


def test_a_tag_beside_a_model_is_averaged_or_dropped_or_left_out_aloud():
    trainer_run(with_zero)
    result = ckavg("run", "--last", 3, "-o", "out")
    assert (result["framework"], result["diagnostics"]) == ("trainer", [])
    assert_mean(read_zero("out/" + Path("out/latest").read_text()), NEWEST_FIRST)
    assert_mean(load_file("out/model.safetensors"), NEWEST_FIRST)

    alone = ["ckavg.json", "config.json", "model.safetensors", "trainer_state.json"]
    assert not codes(ckavg("run", "--last", 3, "--drop-optimizer", "-o", "out"))
    assert sorted(os.listdir("out")) == alone
    assert not codes(ckavg("run", "--last", 3, "-o", "out.safetensors"))
    shutil.rmtree("run/checkpoint-1/global_step1")
    assert codes(ckavg("run", "--last", 3, "-o", "out")) == ["weights-left-out"]
    assert sorted(os.listdir("out")) == alone


def test_sharded_fsdp_becomes_a_model_folder():
    trainer_run(lambda folder, step: write_fsdp(model(step), folder))
    assert not codes(ckavg("run", "--last", 3, "-o", "out"))
    assert snapshot("out/optimizer_0") == snapshot("run/checkpoint-3/optimizer_0")
    ckavg("run", "--last", 3, "--drop-optimizer", "-o", "out")
    assert not Path("out/optimizer_0").exists()
    ckavg("run", "--last", 3, "--format", "safetensors", "--dtype", "float64", "-o", "whole")
    assert sorted(os.listdir("whole")) == ["ckavg.json", "config.json", "model.safetensors"]
    assert Path("whole/config.json").read_text() == '{"dtype": "float64"}'


def test_full_fsdp_beside_a_model_and_a_second_model():
    def write(folder, step):
        save(folder / "pytorch_model_fsdp.bin", model(step))
        save(folder / "pytorch_model_fsdp_1.bin", model(step + 10))
        save_file(model(step), folder / "model.safetensors")

    trainer_run(write)
    assert not codes(ckavg("run", "--last", 3, "-o", "out"))
    assert_mean(load("out/pytorch_model_fsdp.bin"), NEWEST_FIRST)
    assert_mean(load("out/pytorch_model_fsdp_1.bin"), [model(13), model(12), model(11)])


def test_lightnings_deepspeed_folders_are_ranked_by_its_callback():
    scores = {}
    for epoch, score in enumerate([0.2, 0.9, 0.5], 1):
        name = f"run/epoch={epoch}.ckpt"
        scores[name] = torch.tensor(score)
        callback = {"monitor": "q", "best_model_path": "", "best_k_models": dict(scores)}
        state = {"pytorch-lightning_version": "2.6", "epoch": epoch, "global_step": epoch}
        state["callbacks"] = {"ModelCheckpoint{'monitor': 'q', 'mode': 'max'}": callback}
        write_zero(model(epoch), f"{name}/checkpoint", 3, **state)
        Path(name, "latest").write_text("checkpoint")
    result = ckavg("run", "--best", 2, "-o", "out.ckpt")
    assert (result["framework"], codes(result)) == ("lightning", [])
    assert_mean(read_zero("out.ckpt/checkpoint"), [model(3), model(2)])


def test_verl_across_meshes_with_its_critic():
    for step, (mesh, axis) in enumerate([((3,), 0), ((2,), 1), ((2, 2), 0)], 1):
        folder = write_verl(model(step), Path(f"run/global_step_{step}"), mesh, axis)
        os.rename(write_verl(model(step + 10), "critic") + "/actor", folder / "critic")
        save(folder / "actor/optim_world_size_1_rank_0.pt", {"exp_avg": torch.ones(2) * step})
        (folder / "actor/huggingface").mkdir()
        (folder / "actor/huggingface/config.json").write_text("{}")
    Path("run/latest_checkpointed_iteration.txt").write_text("3")
    result = ckavg("run", "--last", 3, "-o", "out")
    assert (result["framework"], result["diagnostics"]) == ("verl", [])
    assert_mean(read_verl("out", first=2), NEWEST_FIRST)  # The ranks that replicate.
    assert not codes(ckavg("out/critic", "-o", "critic.safetensors"))
    assert_mean(load_file("critic.safetensors"), [model(13), model(12), model(11)])

    ckavg(*(f"run/global_step_{n}/actor" for n in (3, 2, 1)), "--format", "safetensors", "-o", "hf")
    assert_mean(load_file("hf/model.safetensors"), NEWEST_FIRST)
    assert Path("hf/config.json").exists()
    os.remove("run/global_step_1/actor/model_world_size_3_rank_2.pt")
    assert "lacks rank 2" in refused("run", "--last", 3, "-o", "x", kind="corrupt")


def test_safetensors_ranks_across_world_sizes():
    for step in (1, 2, 3):
        write_safetensors_ranks(model(step), f"run/step-{step}", ranks=step + 1)
    assert not codes(ckavg("run", "--last", 3, "-o", "out.safetensors"))
    assert_mean(load_file("out.safetensors"), NEWEST_FIRST)
    os.remove("run/step-3/shard-00002-model-00001-of-00001.safetensors")
    assert "lacks rank 1" in refused("run", "--last", 3, "-o", "x", kind="corrupt")


def test_a_distributed_checkpoint_of_safetensors_blobs_is_refused_by_name():
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save(model(1), storage_writer=dcp.FileSystemWriter("in", serialization_format=form))
    assert "SerializationFormat" in refused("in", "-o", "out", kind="unsupported")


def megatron_ranks_run():
    for step in (1, 2, 3):
        for rank in (0, 1):
            own = model(step)["cube"] + rank
            folder = f"run/iter_{step:07}"
            optimizer = {"fp32_from_fp16_params": [[own]]}
            write_megatron_rank(
                {"w": own.bfloat16()}, folder, f"0{rank}", optimizer, tensor_model_parallel_size=2
            )
            flat = {"param": own.flatten(), "exp_avg": own.flatten() * 2}
            save(f"{folder}/mp_rank_0{rank}/distrib_optim.pt", {0: {(torch.bfloat16, 1): flat}})


def test_megatrons_ranks_are_averaged_apart_with_their_masters():
    megatron_ranks_run()
    result = ckavg("run", "--last", 3, "-o", "out")
    assert (result["framework"], result["diagnostics"]) == ("megatron", [])
    owns = [m["cube"] + 1 for m in NEWEST_FIRST]
    state = load("out/mp_rank_01/model_optim_rng.pt")
    assert_same(state["model"]["w"], sequential_mean([own.bfloat16() for own in owns]))
    assert_same(state["optimizer"]["fp32_from_fp16_params"][0][0], sequential_mean(owns))
    (flat,) = load("out/mp_rank_01/distrib_optim.pt")[0].values()
    assert_same(flat, {"param": sequential_mean(owns).flatten(), "exp_avg": owns[0].flatten() * 2})

    assert "parallelism" in refused("run", "--last", 3, "-o", "x.safetensors", kind="unsupported")
    shutil.rmtree("run/iter_0000002/mp_rank_01")
    assert "lacks rank 1" in refused("run", "--last", 3, "-o", "x", kind="corrupt")


def megatron_run(master=lambda step: model(step)["cube"]):
    for step in (1, 2, 3):
        folder = Path(f"run/iter_{step:07}")
        state = {"w": model(step)["cube"].bfloat16(), "optimizer.state.fp32_param.w": master(step)}
        dcp.save({**state, "optimizer.state.exp_avg.w": torch.ones(2) * step}, checkpoint_id=folder)
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        (folder / "integrity.json").write_text('{"algorithm": "sha256", "files": {}}')


def test_megatrons_masters_and_hashes():
    megatron_run()
    assert ckavg("run", "--last", 3, "-o", "out")["diagnostics"] == []
    found = read_distributed("out")
    assert_same(
        found["optimizer.state.fp32_param.w"], sequential_mean([m["cube"] for m in NEWEST_FIRST])
    )
    assert found["optimizer.state.exp_avg.w"].tolist() == [3, 3]
    assert json.loads(Path("out/integrity.json").read_text())["files"] == {
        name: hashlib.sha256(data).hexdigest()
        for name, data in snapshot("out").items()
        if name not in ("integrity.json", "ckavg.json")
    }
    assert codes(ckavg("run", "--last", 3, "-o", "parts", "--part", "0/1")) == ["hashes-left-out"]


@pytest.mark.parametrize(
    ("master", "options"),
    [
        (lambda step: torch.ones(step), []),
        (lambda step: torch.ones(3, dtype=torch.int16), []),
        (lambda step: torch.ones(3) * step, ["--include", "w"]),
    ],
    ids=["other_shapes", "remainders", "narrowed"],
)
def test_masters_that_cannot_be_matched_name_the_loaders_option(master, options):
    megatron_run(master)
    result = ckavg("run", "--last", 3, "-o", "out", *options)
    assert codes(result) == ["master-weights"] and "--no-load-optim" in result["warnings"][0]
    assert_same(read_distributed("out")["optimizer.state.fp32_param.w"], master(3))
    assert not codes(ckavg("run", "--last", 3, "-o", "out", "--drop-optimizer", *options))


@pytest.mark.parametrize("seed", range(8))
def test_stage_3_on_random_world_sizes_and_shapes(seed):
    """Some ranks hold nothing of a tensor, and a chunk may span many ranks or a part of one."""
    rng = random.Random(seed)
    shapes = [[rng.randint(1, 9) for _ in range(rng.randint(0, 4))] for _ in range(6)]
    start = {f"w{i}": torch.randn(shape) for i, shape in enumerate([*shapes, (257, 300)])}
    models = [{name: t + torch.randn_like(t) / 100 for name, t in start.items()} for _ in range(2)]
    ranks = rng.randint(2, 9)
    tags = [
        write_zero(models[0], "a/global_step2", 3, ranks),
        write_zero(models[1], "a/global_step1", 3, rng.randint(1, 30)),
    ]
    ckavg(*tags, "-o", "out")
    assert_mean(read_zero("out"), models)
    last = load(f"out/zero_pp_rank_{ranks - 1}_mp_rank_00_model_states.pt")
    assert {name: t.numel() for name, t in last["module"].items()} == dict.fromkeys(start, 0)
    ckavg(*tags[::-1], "-o", "out.safetensors")
    assert_mean(load_file("out.safetensors"), models[::-1])
