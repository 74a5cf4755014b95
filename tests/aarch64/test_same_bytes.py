"""The build for Arm, under qemu, against the build for this machine."""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import conformance
from checkpoints import fairseq_state, load, save, save_models, sequential_mean
from command import BUILD, CKAVG, snapshot
from layouts import EVERY_FORM
from merge_inputs import WEIGHT, factors, normal, write_adapter, write_model

ARM = BUILD / "aarch64"
EMULATED = ["qemu-aarch64", "-L", os.environ["CKAVG_SYSROOT"], ARM / "bin/ckavg"]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def on_both(*words):
    """Checks that the two print the same and write the same to "out", and gives the JSON."""
    outcomes = []
    for program in ([CKAVG], EMULATED):
        shutil.rmtree("out") if Path("out").is_dir() else Path("out").unlink(missing_ok=True)
        done = subprocess.run([*program, *map(str, words), "--json"], capture_output=True)
        assert done.returncode == 0, done.stderr
        outcomes.append((json.loads(done.stdout), snapshot("out")))
    assert outcomes[0][0] == outcomes[1][0]
    is_same = outcomes[0][1] == outcomes[1][1]  # Apart, or pytest would print megabytes.
    assert is_same
    return outcomes[1][0]


def test_the_kernels_are_at_vecs_for_neon():
    (kernels,) = ARM.glob("src/CMakeFiles/ckavg_kernels_default.dir/**/*.o")
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", kernels], text=True)
    assert re.search(r"fadd\s+v\d+\.4s", code) and re.search(r"fcvtl2?\s+v\d+\.4s", code)
    assert not re.search(r"\b(fmla|fmadd)\b", code)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--weights 3,-1,0.1,1e-3,7",
        "--weights .1,.2,.3,.4,5 --no-normalize",
        "--weighting ema:0.7",
        "--weighting wsm",
        "--accumulate float64",
        *(f"--dtype {name}" for name in ("float64", "float16", "bfloat16", "float8_e4m3fn")),
    ],
)
def test_every_dtype_from_the_subnormals_to_overflow(options):
    torch.manual_seed(0)

    def draw(dtype):
        info = torch.finfo(dtype)
        powers = torch.linspace(math.log2(info.tiny) - 10, math.log2(info.max) - 0.01, 20_001)
        return ((2 * torch.rand(20_001) - 1) * 2.0 ** powers.double()).to(dtype)

    def model():
        floats = {str(dtype): draw(dtype) for dtype in FLOATS + FLOAT8}
        integers = {str(d): torch.randint(-128, 128, [999]).to(d) for d in (torch.int8, torch.long)}
        return {**floats, **integers, "complex": torch.randn(99, dtype=torch.complex64)}

    on_both(*save_models(*(model() for _ in range(5))), "-o", "out", *options.split())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_tie_of_16_bits(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ordinary = every[every.float().abs() < 1e38]
    models = [{"ordinary": ordinary.roll(n), "every": every.roll(n)} for n in (0, 1)]
    on_both(*save_models(*models), "-o", "out")
    expected = sequential_mean([model["ordinary"] for model in models])
    assert torch.equal(
        load("out")["model"]["ordinary"].view(torch.short), expected.view(torch.short)
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_pair_of_special_values(dtype):
    top = torch.finfo(dtype).max
    specials = [0.0, -0.0, 1.0, top, -top, top / 3, math.inf, -math.inf, math.nan, -math.nan]
    pairs = torch.tensor(list(itertools.product(specials, repeat=2)), dtype=dtype)
    paths = save_models(*({"w": column.clone()} for column in pairs.T))
    on_both(*paths, "-o", "out")
    on_both(*paths, "-o", "out", "--weights", "1.7,-0.7")
    on_both("diff", *paths)


@pytest.mark.parametrize("form", EVERY_FORM)
def test_every_format(form):
    on_both(*conformance.write(form), "-o", "out", *conformance.as_the_others(form))
    conformance.check(conformance.read(form))


@pytest.mark.parametrize("weighting", ["uniform", "steps", "power:0.05", "power:0.2"])
def test_choosing_and_weighing_in_a_run_with_a_name_beyond_ascii(weighting):
    for step in (10, 25, 40, 90):
        save(f"größe/checkpoint_1_{step}.pt", fairseq_state(math.sin(step), step))
    result = on_both("größe", "--last", 3, "--weighting", weighting, "-o", "out")
    assert [item["step"] for item in result["inputs"]] == [90, 40, 25]


def test_exact_lora():
    for rank in (2, 3):
        pair = {"lora_down": torch.randn(rank, 70), "lora_up": torch.randn(50, rank)}
        tensors = {f"lora_unet_q.{name}.weight": factor for name, factor in pair.items()}
        save_file({**tensors, "lora_unet_q.alpha": torch.tensor(7.0)}, f"{rank}.safetensors")
    on_both("2.safetensors", "3.safetensors", "--lora", "exact", "-o", "out")


@pytest.mark.parametrize("method", ["mean", "slerp", "model-stock", "ties", "dare-ties"])
def test_a_merge_of_a_fine_tune_and_an_adapter(method):
    weight = normal(0, 300, 257)
    for name, moved in ("base", 0), ("tuned", 0.1):
        write_model(name, {WEIGHT: (weight + moved * normal(1, 300, 257)).bfloat16()})
    write_adapter("lora", factors(2, rows=300, columns=257), lora_alpha=0.1)
    density = ["--density", 0.4] if "ties" in method else []
    on_both("tuned", "lora", "--base", "base", "--method", method, *density, "-o", "out")
