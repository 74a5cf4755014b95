"""DeepSpeed, Megatron, accelerate, SpeechBrain and Ultralytics write runs and load averages.

Each test that has ranks runs in processes of its own, since these libraries change global state.
"""

import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

from checkpoints import assert_mean, assert_same, sequential_mean
from command import chosen, ckavg, codes, snapshot
from manual import follow
from two_ranks import on_first_rank, on_two_ranks


def average(*options, framework):
    def call():
        result = ckavg("run", "--last", 3, *options)
        assert (result["framework"], result["warnings"]) == (framework, [])

    on_first_rank(call)


class Net(torch.nn.Module):
    """It has a tie, a frozen layer and a buffer, and sizes that two ranks share unevenly."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(7, 5)
        self.fixed = torch.nn.Linear(5, 5).requires_grad_(False)
        self.inner = torch.nn.Linear(5, 5)
        self.head = torch.nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.inner(self.fixed(self.embed(tokens)))).float().square().mean()


def import_deepspeed():
    import deepspeed

    # Its shared-memory collectives would be compiled first. gloo's do as well.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed


def zero_config(stage):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage, **buckets}}


def converted(run, tag=None):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(run, tag)


def train_and_resume_with_deepspeed(rank):
    deepspeed = import_deepspeed()

    def start(stage, rate):
        torch.manual_seed(0)
        net = Net()
        trained = [p for p in net.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.dim() == dim]} for dim in (2, 1)]
        config = {"train_micro_batch_size_per_gpu": 1, **zero_config(stage)}
        optimizer = torch.optim.AdamW(groups, rate)
        return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]

    def step(engine):
        engine.backward(engine(torch.tensor([[1, 2 + rank]])))
        engine.step()

    def weights_of(engine):
        with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
            return {name: p.detach().clone() for name, p in engine.module.named_parameters()}

    def assert_average_outlasts_a_step(engine, masters):
        for group in engine.optimizer.param_groups:
            group["lr"] = 0.0
        step(engine)
        found = weights_of(engine)
        for name in masters[0]:
            assert_same(found[name], sequential_mean([m[name] for m in masters]).bfloat16())
            assert not torch.equal(found[name], masters[0][name].bfloat16())

    for stage in range(4):
        Path(f"stage{stage}").mkdir(exist_ok=True)
        os.chdir(f"stage{stage}")
        engine, masters = start(stage, 0.05), []
        for _ in range(3):
            step(engine)
            engine.save_checkpoint("run")
            named = engine.module.named_parameters()
            full = deepspeed.utils.safe_get_full_fp32_param
            if stage == 0:
                groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups)
                full = {p: master for group in groups for p, master in zip(*group)}.get
            masters.insert(0, {n: full(p).detach().clone() for n, p in named if p.requires_grad})
        before = snapshot("run")
        average("-o", "average", framework="deepspeed")
        average("-o", "average.safetensors", framework="deepspeed")
        assert snapshot("run") == before

        if stage > 0:
            inputs = [converted("run", f"global_step{n}") for n in (3, 2, 1)]
            assert_mean(converted("average"), inputs)
            # At stage 1 DeepSpeed's own conversion leaves out what is frozen.
            whole = load_file("average.safetensors")
            assert whole.keys() == engine.module.state_dict().keys()
            assert_mean({name: whole[name] for name in inputs[0]}, inputs)

        resumed = start(stage, 0.05)
        follow("docs/large-trainers.md", "DeepSpeed", engine=resumed)
        assert_average_outlasts_a_step(resumed, masters)

        average("-o", "run/average", framework="deepspeed")
        assert Path("run/latest").read_text() == "global_step3"
        by_tag = start(stage, 0.05)
        by_tag.load_checkpoint("run", tag="average")
        assert_average_outlasts_a_step(by_tag, masters)
        os.chdir("..")


def test_a_deepspeed_resume_at_each_stage_still_holds_the_average_after_a_step():
    on_two_ranks(train_and_resume_with_deepspeed)


def tiny_llama(tied=True):
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=tied, **sizes)
    return transformers.LlamaForCausalLM(config)


def train_with_trainer(rank, stage):
    import_deepspeed()

    def train(folder, steps, rate, resume=None):
        config = {"train_micro_batch_size_per_gpu": "auto", **zero_config(stage)}
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            save_steps=1,
            learning_rate=rate,
            optim="adamw_torch",
            bf16=True,
            use_cpu=True,
            deepspeed=config,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
        transformers.Trainer(tiny_llama(), arguments, train_dataset=data).train(resume)

    train("run", 3, 0.05)
    average("-o", "average", framework="trainer")
    average("-o", "whole", "--format", "safetensors", framework="trainer")
    # The schedule has reached a rate of 0, so the next step changes nothing.
    train("resumed", 4, 0.05, "average")
    dist.barrier()
    inputs = [converted(f"run/checkpoint-{n}") for n in (3, 2, 1)]
    assert_mean(converted("resumed/checkpoint-4"), inputs)
    if rank == 0:
        torch.save(inputs, "inputs.pt")


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_resumes_and_from_pretrained_loads_an_average_of_deepspeed(stage):
    on_two_ranks(train_with_trainer, stage)
    inputs = torch.load("inputs.pt")
    if stage == 2:  # Trainer has saved the model itself, in bfloat16.
        inputs = [{name: tensor.bfloat16() for name, tensor in state.items()} for state in inputs]
    dtype = torch.float32 if stage == 3 else "auto"
    loaded = transformers.AutoModelForCausalLM.from_pretrained("whole", dtype=dtype)
    assert_mean(loaded.state_dict(), inputs)


def train_with_fsdp(rank):
    """Accelerator has no FSDP on a CPU, so this calls the functions that its save_state does."""
    import accelerate
    from accelerate.checkpointing import save_accelerator_state
    from accelerate.utils import fsdp_utils

    accelerate.PartialState(cpu=True)
    owner = types.SimpleNamespace(process_index=rank, num_processes=2, is_fsdp2=True)
    owner.is_main_process, owner.wait_for_everyone = rank == 0, dist.barrier
    model = tiny_llama(tied=False)  # torch cannot save a tie as safetensors.
    torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def whole():
        return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}

    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT", "safetensors", "verl"):
        Path(kind).mkdir(exist_ok=True)
        os.chdir(kind)
        is_accelerates = kind.endswith("DICT")
        if is_accelerates:
            plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        states = []
        for step in (1, 2, 3):
            tokens = torch.tensor([[1, 2 + rank, 4]])
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            states.insert(0, whole())
            folder = f"run/global_step_{step}"
            if is_accelerates:
                fsdp_utils.save_fsdp_model(plugin, owner, model, folder)
                fsdp_utils.save_fsdp_optimizer(plugin, owner, optimizer, model, folder)
                save_accelerator_state(folder, [], [], [], [], rank, step)
            elif kind == "safetensors":
                writer = dcp.HuggingFaceStorageWriter(folder, save_distributed=True)
                dcp.save(model.state_dict(), storage_writer=writer)
            else:  # As verl's FSDPCheckpointManager does.
                os.makedirs(folder, exist_ok=True)
                torch.save(model.state_dict(), f"{folder}/model_world_size_2_rank_{rank}.pt")

        framework = "accelerate" if is_accelerates else {"verl": "verl"}.get(kind)
        average("-o", "average", framework=framework)
        average("-o", "average.safetensors", framework=framework)
        if is_accelerates:
            fsdp_utils.load_fsdp_model(plugin, owner, model, "average")
            fsdp_utils.load_fsdp_optimizer(plugin, owner, optimizer, model, "average")
        elif kind == "safetensors":
            dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader("average"))
        else:
            file = f"average/model_world_size_2_rank_{rank}.pt"
            model.load_state_dict(torch.load(file, weights_only=False))
        assert_mean(whole(), states)
        assert_mean(load_file("average.safetensors"), states)
        os.chdir("..")


def test_what_fsdp_saves_through_accelerate_and_as_ranks_files():
    on_two_ranks(train_with_fsdp)


def save_and_load_with_megatron(rank):
    # These are kernels for a GPU, and importing them would take Triton, which is very large.
    sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.MagicMock()
    from megatron.core import dist_checkpointing

    def state_at(step):
        """Under the keys of a GPT model and its optimizer, with the layers stacked."""
        share = torch.linspace(0, 1, 12).view(3, 4) + rank + step**2

        def sharded(key, tensor, layer):
            places = (0, layer, 2), (1, rank, 2)
            of = dist_checkpointing.ShardedTensor.from_rank_offsets
            return of(key, tensor + layer, *places, prepend_axis_num=1)

        key = "decoder.layers.mlp.linear_fc1.weight"
        prefixes = {"master": "optimizer.state.fp32_param.", "moment": "optimizer.state.exp_avg."}
        state = {n: [sharded(p + key, share, i) for i in (0, 1)] for n, p in prefixes.items()}
        return {"model": [sharded(key, share.bfloat16(), i) for i in (0, 1)], "step": step, **state}

    for step in (1, 2, 3):
        os.makedirs(f"run/iter_{step:07}", exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state_at(step), f"run/iter_{step:07}", verify_integrity=True)
    Path("run/latest_checkpointed_iteration.txt").write_text("3")
    average("-o", "average/iter_0000003", framework="megatron")

    found = dist_checkpointing.load(state_at(0), "average/iter_0000003", verify_integrity=True)
    inputs = [state_at(step) for step in (3, 2, 1)]
    for kind in ("model", "master"):
        assert_same(found[kind][1], sequential_mean([state[kind][1].data for state in inputs]))
    assert_same([found["moment"][1], found["step"]], [inputs[0]["moment"][1].data, 3])


def test_megatron_loads_the_average_with_its_masters_and_verifies_the_hashes():
    on_two_ranks(save_and_load_with_megatron)


def test_speechbrain():
    # Only its checkpoints are wanted, and these two packages' own __init__ need torchaudio.
    for name in ("speechbrain", "speechbrain.utils"):
        bare = types.ModuleType(name)
        bare.__path__ = list(importlib.util.find_spec(name).submodule_search_locations)
        sys.modules[name] = bare
    from speechbrain.utils.checkpoints import Checkpointer, average_checkpoints
    from speechbrain.utils.epoch_loop import EpochCounter

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer, counter = torch.optim.Adam(model.parameters(), 0.01), EpochCounter(5)
    objects = {"model": model, "optimizer": optimizer, "counter": counter}
    saver = Checkpointer("results/save", objects)
    for epoch in counter:
        model(torch.randn(6, 4)).abs().mean().backward()
        optimizer.step()
        saver.save_checkpoint(meta={"ACC": epoch % 4 / 10, "epoch": epoch})

    newest = [
        checkpoint.path.name
        for checkpoint in saver.find_checkpoints(
            max_num_checkpoints=2, importance_key=lambda c: c.meta["unixtime"]
        )
    ]
    assert chosen("results", "--last", 2) == newest
    expected = average_checkpoints(
        saver.find_checkpoints(max_key="ACC", max_num_checkpoints=3), "model"
    )
    follow("docs/frameworks.md", "SpeechBrain", Checkpointer=Checkpointer, recoverables=objects)
    assert counter.current == 3
    for name, tensor in model.state_dict().items():
        assert not tensor.is_floating_point() or torch.allclose(tensor, expected[name], atol=1e-7)


def test_ultralytics(monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", os.getcwd())
    import ultralytics
    from ultralytics.engine.trainer import BaseTrainer
    from ultralytics.nn.tasks import ClassificationModel
    from ultralytics.utils.torch_utils import ModelEMA, strip_optimizer

    ultralytics.settings.update(sync=False)
    layers = {"backbone": [[-1, 1, "Conv", [8, 3, 2]]], "head": [[-1, 1, "Classify", ["nc"]]]}
    model, weights = (
        ClassificationModel({"nc": 2, **layers}, verbose=False),
        Path("runs/train/exp/weights"),
    )
    # All that the trainer's own save_model reads. Real training would need a data set.
    trainer = types.SimpleNamespace(model=model, ema=ModelEMA(model), save_period=1, metrics={})
    trainer.optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer.scaler, trainer.read_results_csv = torch.amp.GradScaler(enabled=False), dict
    trainer.wdir, trainer.last, trainer.best = weights, weights / "last.pt", weights / "best.pt"
    trainer.args = types.SimpleNamespace(task="classify")
    trainer.stopper = types.SimpleNamespace(best_fitness=0, best_epoch=0)
    for trainer.epoch, trainer.fitness in enumerate([0.1, 0.7, 0.6, 0.2]):
        model(torch.randn(2, 3, 8, 8)).square().mean().backward()
        trainer.optimizer.step()
        trainer.ema.update(model)
        trainer.best_fitness = 0.7 if trainer.epoch else 0.1
        BaseTrainer.save_model(trainer)
    strip_optimizer(trainer.last)
    strip_optimizer(trainer.best)

    def loaded(path):
        return ultralytics.YOLO(path).model.half().state_dict()

    for selection, epochs in ("--best", (2, 1)), ("--last", (3, 2)):
        assert not codes(ckavg("runs/train/exp", selection, 2, "-o", "average.pt"))
        assert_mean(loaded("average.pt"), [loaded(weights / f"epoch{n}.pt") for n in epochs])
    found = follow("docs/frameworks.md", "YOLO", ultralytics=ultralytics)["model"]
    assert_mean(
        found.model.half().state_dict(), [loaded(weights / f"epoch{n}.pt") for n in (3, 2, 1)]
    )
