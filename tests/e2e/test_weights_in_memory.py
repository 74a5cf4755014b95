"""`load`, `iter_weights` and `average_into` on plain torch, and the typed read-only commands."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import ckavg
from checkpoints import assert_mean, assert_same, save_models
from command import fault_env
from conformance import write
from formats import FORMATS
from two_ranks import on_two_ranks


def network(seed=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model.eval()


def saved_networks(wrap=lambda model: model):
    paths = save_models(*(wrap(network(seed)).state_dict() for seed in (1, 2, 3)))
    return paths, [network(seed).state_dict() for seed in (1, 2, 3)]


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_streams_what_it_would_write(form):
    paths = write(form)
    written = ckavg.load(ckavg.average(paths, "out.safetensors").output)
    for found in ckavg.load(paths), dict(ckavg.iter_weights(paths, threads=3)):
        assert found.keys() == written.keys()
        for name, array in found.items():
            assert array.dtype == written[name].dtype and array.tobytes() == written[name].tobytes()


def test_arrays_of_every_kind():
    def state(value):
        tied = torch.full((3,), value)
        wide = torch.linspace(-value, value, 300_001).bfloat16()
        others = {"empty": torch.ones(0, 2), "one": torch.tensor(value), "flag": torch.tensor(True)}
        return {"first": tied, "wide": wide, **others, "again": tied}

    paths = save_models(state(1.0), state(3.0))
    arrays = ckavg.load(paths)
    assert list(arrays) == list(state(0.0))
    wide = ((state(1.0)["wide"].float() + state(3.0)["wide"].float()) / 2).bfloat16().float()
    assert arrays["wide"].dtype == "float32" and numpy.array_equal(arrays["wide"], wide)
    assert (arrays["empty"].shape, arrays["one"], arrays["flag"]) == ((0, 2), 2, True)
    arrays["first"] += 1
    assert arrays["again"].tolist() == [2, 2, 2]
    assert [name for name, _ in ckavg.iter_weights(paths)][:3] == ["first", "again", "wide"]


def test_nothing_is_written(monkeypatch):
    paths, states = saved_networks()
    for name, value in fault_env("errno:28", "mkdir,pwrite").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ckavg.CkavgError, match="No space"):
        ckavg.average(paths, "out.pt")
    assert_mean({k: torch.tensor(v) for k, v in ckavg.load(paths).items()}, states)
    assert ckavg.average_into(network(), paths).output == ""


def test_an_abandoned_iteration_ends_the_command():
    paths = save_models({f"w{i}": torch.ones(1 << 20) for i in range(8)})
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before = set(children.read_text().split())
    weights = ckavg.iter_weights(paths)
    assert next(weights)[0] == "w0"
    weights.close()
    assert set(children.read_text().split()) <= before


def test_a_killed_command_is_an_error_and_no_short_array():
    paths = save_models({f"w{i}": torch.ones(1 << 20) for i in range(8)})
    weights = ckavg.iter_weights(paths)
    next(weights)
    newest = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[-1]
    os.kill(int(newest), signal.SIGKILL)
    with pytest.raises(ckavg.CkavgError, match="ended with status"):
        assert all(array.all() for _, array in weights)


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


def compile_a_layer(model):
    model[2] = torch.compile(model[2], backend="eager")
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "both": lambda model: nn.DataParallel(torch.compile(model, backend="eager")),
    "a compiled layer": compile_a_layer,
    "held": Holder,
}


@pytest.mark.heavy
@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("live", WRAPPERS)
def test_either_side_may_be_wrapped(saved, live):
    paths, states = saved_networks(WRAPPERS[saved])
    model = network()
    parameters = list(model.parameters())
    ckavg.average_into(WRAPPERS[live](copy.copy(model)), paths)
    fresh = network()
    ckavg.average(save_models(*states), "plain.pt")
    fresh.load_state_dict(torch.load("plain.pt")["model"])
    batch = torch.randn(4, 6)
    assert torch.equal(model(batch), fresh(batch))
    assert all(a is b for a, b in zip(model.parameters(), parameters))


def load_on_a_rank(rank, kind, paths, expected):
    from torch.distributed.fsdp import fully_shard

    model = network()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
    batch = torch.ones(4, 6).cumsum(0)
    with torch.no_grad():
        before = model(batch)
        if kind == "fsdp":
            with pytest.raises(ckavg.CkavgError, match=r"another rank|absent"):
                ckavg.average_into(model, "absent" if rank else paths)
            with pytest.raises(ckavg.CkavgError, match="chose different"):
                ckavg.average_into(model, paths[rank:][:2])
            assert torch.equal(model(batch), before)
        ckavg.average_into(model, paths)
        assert torch.equal(model(batch), expected(batch))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_on_two_ranks(kind):
    paths, _ = saved_networks()
    fresh = network()
    fresh.load_state_dict(torch.load(ckavg.average(paths, "out.pt").output)["model"])
    on_two_ranks(load_on_a_rank, kind, paths, fresh)


def refusal(model, paths, kind="mismatch", **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ckavg.CkavgError) as caught:
        ckavg.average_into(model, paths, **options)
    assert caught.value.kind == kind
    assert_same(model.state_dict(), before)
    return str(caught.value)


def test_a_mismatch_says_which_side_has_what():
    paths, states = saved_networks()
    model = nn.Sequential(*network()[:2], nn.ReLU(), nn.Linear(5, 3))
    message = refusal(model, paths)
    assert "Only the model has '3.weight', '3.bias'. Only the average has '2.weight'" in message
    assert "another head" in message and "strict=False" in message

    model[2] = nn.Linear(5, 4)
    assert "'2.weight' is [4, 5] in the model and [3, 5] in the average" in refusal(model, paths)
    head = model[2].weight.clone()
    with pytest.warns(UserWarning, match="only some tensors were loaded"):
        result = ckavg.average_into(model, paths, strict=False)
    assert result.missing_keys == ["3.weight", "3.bias"] and result.unexpected_keys == []
    assert result.mismatched_keys == ["2.weight", "2.bias"] and torch.equal(model[2].weight, head)
    assert_mean({"w": model[0].weight.data}, [{"w": state["0.weight"]} for state in states])
    assert "another model" in refusal(nn.GRU(1, 1), paths, strict=False)


def test_the_likely_cause_is_named():
    both = nn.ModuleDict({"student": network(), "teacher": network(1)})
    assert "under 'student'" in refusal(network(), save_models(both.state_dict()))
    assert "part 'student'" in refusal(both, save_models(network().state_dict()))


def test_what_would_load_wrongly_is_refused():
    def pair():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    paths, tied, codes = save_models(pair().state_dict()), pair(), pair()
    tied[1].weight = tied[0].weight
    assert "are tied in the model" in refusal(tied, paths)
    codes[0].weight = nn.Parameter(torch.ones(3, 3, dtype=torch.int8), requires_grad=False)
    assert "torch.int8 in the model" in refusal(codes, paths)
    with pytest.raises(ckavg.CkavgError, match="meta device"):
        ckavg.average_into(pair().to("meta"), paths)

    untied = pair()
    ckavg.average_into(untied, save_models(tied.state_dict()))
    assert_same(dict(untied.state_dict()), {k: v.clone() for k, v in tied.state_dict().items()})


def test_a_late_failure_leaves_the_model_as_it_was():
    paths, states = saved_networks()
    model = network()
    before = copy.deepcopy(model.state_dict())
    hook = model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ckavg.average_into(model, paths)
    assert_same(model.state_dict(), before)
    hook.remove()

    last = states[2]["2.bias"].numpy().tobytes()
    Path(paths[2]).write_bytes(Path(paths[2]).read_bytes().replace(last, bytes(len(last))))
    assert "damaged" in refusal(model, paths, kind="corrupt")


def test_the_model_keeps_its_dtype_and_its_strides():
    def large(dtype, seed):
        torch.manual_seed(seed)
        return nn.Conv2d(300, 301, 3).to(dtype, memory_format=torch.channels_last)

    model = large(torch.bfloat16, 0)
    ckavg.average_into(model, save_models(large(torch.float32, 1).state_dict()))
    assert torch.equal(model.weight, large(torch.float32, 1).weight.bfloat16())
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_inspect_and_diff_are_typed():
    Path("run").mkdir()
    for step in 1, 2:
        torch.save({"model": {"w": torch.full((2,), float(step))}, "step": step}, f"run/{step}.pt")
    found = ckavg.inspect("run/2.pt")
    assert isinstance(found, ckavg.CheckpointInfo) and (found.step, found.keys) == (2, ["model"])
    assert [(t.name, t.dtype, t.shape) for t in found.tensors] == [("model.w", "float32", [2])]
    assert [member.step for member in ckavg.inspect("run").checkpoints] == [1, 2]
    difference = ckavg.diff("run/1.pt", "run/2.pt")
    assert (difference.changed, difference.tensors[0].largest_difference) == (1, 1)
    assert ckavg.diff("run/1.pt", "run/2.pt", top=0).tensors == []


def test_merge_runs_a_mergekit_file():
    for name, value in ("a", 1.0), ("b", 5.0):
        write_model = {"model.norm.weight": torch.full((4,), value)}
        Path(name).mkdir()
        torch.save(write_model, f"{name}/pytorch_model.bin")
        Path(name, "config.json").write_text("{}")
    models = [f"- {{model: {n}, parameters: {{weight: {w}}}}}" for n, w in (("a", 3), ("b", 1))]
    Path("mix.yml").write_text("\n".join(["merge_method: linear", "models:", *models]))
    result = ckavg.merge("mix.yml", "merged", dtype="float16")
    assert ckavg.load(result.output)["model.norm.weight"].tolist() == [2] * 4


def test_a_forked_process_gets_threads_of_its_own():
    program = """
import argparse, os, ckavg
kept = ckavg.ManagedCheckpoints(1, False)
kept.append("0.pt")
def save(folder):
    args = argparse.Namespace(
        save_dir=folder, no_epoch_checkpoints=True, log_verbose=False, max_checkpoints_kept=-1
    )
    state = {"epoch": 1, "batch_offset": None, "last_checkpoints": kept}
    return ckavg.save_averaged_checkpoint_async(args, state).result(timeout=60)
save("parent")
if os.fork() == 0:
    save("child")
    os._exit(0)
os.wait()
"""
    save_models({"w": torch.ones(2)})
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Path("child/averaged_checkpoint1_None.pt").exists()
