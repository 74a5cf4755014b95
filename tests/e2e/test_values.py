"""The arithmetic, dtype by dtype. Expected values come from torch or from exact fractions."""

import math
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from checkpoints import assert_same, average, load, mean_of, save_models, sequential_mean
from command import ckavg, refused

tensor = torch.tensor
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def machine_kernels():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"default": set(), "avx2": {"avx2", "fma", "f16c"}, "avx512": {"avx512bw", "avx512dq"}}
    return [name for name, wanted in needs.items() if wanted <= flags]


def test_fairseqs_unit_case():
    def model(a, b, c):
        return OrderedDict(
            a=tensor(a, dtype=torch.float64),
            b=tensor(b, dtype=torch.float32),
            c=tensor(c, dtype=torch.int32),
        )

    paths = save_models(
        model([100], [[1, 2, 3], [4, 5, 6]], [7, 8, 9]), model([1], [[1] * 3] * 2, [2, 2, 2])
    )
    found = average(paths)["model"]
    assert type(found) is OrderedDict
    assert_same(found, model([50.5], [[1, 1.5, 2], [2.5, 3, 3.5]], [4, 5, 5]))


@pytest.mark.parametrize("kernel", machine_kernels())
def test_every_kernel_gives_the_bits_of_the_sequential_sum(kernel):
    torch.manual_seed(0)
    # The scales reach into the subnormals, and the length leaves a tail after the last vector.
    scales = 10.0 ** torch.linspace(-42, 1, 70_001)
    models = [
        {str(d): (torch.randn(70_001) * scales).to(d) for d in FLOATS + FLOAT8} for _ in range(7)
    ]
    ckavg(*save_models(*models), "-o", "out.pt", env={"CKAVG_KERNEL": kernel})
    expected = {name: sequential_mean([model[name] for model in models]) for name in models[0]}
    assert_same(load("out.pt")["model"], expected)


@pytest.mark.parametrize("kernel", machine_kernels())
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_rounds_ties_to_even_and_sees_what_is_not_finite(kernel, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    # The mean of two neighbours is a tie. The largest overflow a float32 sum, so they stand apart.
    ordinary = every[every.float().abs() < 1e38]
    marked = [ordinary.index_fill(0, tensor([i]), x) for i in (8, 41) for x in (math.inf, math.nan)]
    models = [
        {"ordinary": ordinary.roll(shift), "every": every, **dict(zip("abcd", marked))}
        for shift in (0, 1)
    ]
    result = ckavg(*save_models(*models), "-o", "out.pt", env={"CKAVG_KERNEL": kernel})
    found = load("out.pt")["model"]
    assert_same(found.pop("ordinary"), sequential_mean([model["ordinary"] for model in models]))
    for name, mean in found.items():
        torch.testing.assert_close(mean, models[0][name], rtol=0, atol=0, equal_nan=True)
    assert "'0.pt' has NaN in 'b', 'd', 'every'" in result["warnings"][0]


def test_an_unknown_kernel_is_refused():
    paths = save_models({"w": torch.ones(1)})
    assert "default" in refused(*paths, "-o", "x", kind="usage", env={"CKAVG_KERNEL": "sse9"})


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (torch.int64, [-1, -2], -1),
        (torch.uint8, [200, 200], 200),
        (torch.int8, [100, 100], 100),
        (torch.int8, [-128, 127], 0),
        (torch.int64, [2**62, 2**62], 2**62),
        (torch.int64, [-(2**63)] * 3, -(2**63)),
        (torch.uint64, [2**64 - 1, 2**64 - 3], 2**64 - 2),
        (torch.int16, [7, 8, 8], 7),
        (torch.float16, [1, 2], 1.5),
        (torch.float16, [65504, 65504], 65504),
        (torch.float32, [-0.0, -0.0], -0.0),
        (torch.bool, [True, False, False], True),
        (torch.complex64, [1 + 2j, 2 - 4j], 1.5 - 1j),
        (torch.complex128, [1 + 2j, 2 - 4j], 1.5 - 1j),
        (torch.complex32, [1 + 2j, 2 - 4j], 1.5 - 1j),
    ],
)
def test_small_means(dtype, values, expected):
    found = mean_of([tensor([value], dtype=dtype) for value in values])
    assert_same(found, tensor([expected], dtype=dtype))


def test_copies_of_bfloat16_keep_their_bits():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    numbers = every[~every.isnan()].clone()
    assert_same(mean_of([numbers] * 10), numbers)


def test_twenty_bfloat16_checkpoints_give_the_rounded_exact_mean():
    torch.manual_seed(0)
    walk = torch.randn(100_000) * 0.02 + (torch.randn(20, 100_000) * 1e-3).cumsum(0)
    run = [step.bfloat16() for step in walk]
    exact = torch.stack(run).double().mean(0).bfloat16()
    assert (mean_of(run) == exact).double().mean() >= 0.999


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", [[], ["--weights", "3,-1,0.1"]])
def test_masks_are_unchanged(dtype, options):
    mask = tensor([torch.finfo(dtype).min, -math.inf, 0, torch.finfo(dtype).max] * 20, dtype=dtype)
    result = ckavg(*save_models(*[{"w": mask}] * 3), "-o", "out.pt", *options)
    assert_same(load("out.pt")["model"]["w"], mask)
    assert result["warnings"] == []


def test_an_overflowing_sum_is_computed_again():
    values = [tensor([3e38, 1.0]), tensor([2e38, 2.0]), tensor([-1e38, 4.0])]
    exact = float(sum(Fraction(v[0].item()) for v in values) / 3)
    assert_same(mean_of(values), tensor([exact, sequential_mean(values)[1]]))


def test_sums_of_float64_overflow_nothing():
    top = torch.finfo(torch.float64).max
    values = [tensor([x], dtype=torch.float64) for x in (top, top, -top, top / 2)]
    assert mean_of(values).item() == float(Fraction(top) * 3 / 8)
    paths = save_models(*({"w": value} for value in values[:2]))
    result = ckavg(*paths, "-o", "out.pt", "--weights", "2,3", "--no-normalize")
    assert "clamped" in result["warnings"][0] and load("out.pt")["model"]["w"].item() == top


@pytest.mark.parametrize("size", [2.0**1022, 2.0**600, 2.0**479, 1.0, 2.0**-482, 2.0**-1070])
def test_diff_measures_numbers_whose_squares_are_out_of_range(size):
    a, b = (tensor(x, dtype=torch.float64) * (size / 2) for x in ([-3, -4], [2, 7.5]))
    result = ckavg("diff", *save_models({"w": a}, {"w": b}))
    assert result["relative_distance"] == pytest.approx(math.hypot(5, 11.5) / 5, rel=1e-14)


def test_scalars_and_empty_tensors():
    models = [{"s": tensor(v), "e": torch.empty(0, 3)} for v in (1.0, 2.0)]
    assert_same(average(save_models(*models))["model"], {"s": tensor(1.5), "e": torch.empty(0, 3)})


def test_nan_is_passed_on_with_a_warning():
    def model(value):
        return {"w": tensor([1.0, value]), "pos._float_tensor": tensor([value])}

    (warning,) = ckavg(*save_models(model(1.0), model(math.nan)), "-o", "out.pt")["warnings"]
    assert "'1.pt' has NaN in 'w'," in warning
    assert_same(load("out.pt")["model"]["w"], tensor([1.0, math.nan]))


def test_an_infinity_in_one_input_gets_a_warning():
    paths = save_models({"w": tensor([1.0])}, {"w": tensor([math.inf])})
    assert "'w'" in ckavg(*paths, "-o", "out.pt")["warnings"][0]
    assert load("out.pt")["model"]["w"] == math.inf


def test_mixed_floating_dtypes_give_the_donors():
    paths = save_models({"w": tensor([1.0])}, {"w": tensor([2.0]).bfloat16()})
    for order, dtype in [(paths, torch.float32), (paths[::-1], torch.bfloat16)]:
        (warning,) = ckavg(*order, "-o", "out.pt")["warnings"]
        assert "bfloat16" in warning and "'w'" in warning
        assert_same(load("out.pt")["model"]["w"], tensor([1.5], dtype=dtype))


def test_float_against_integer_is_an_error():
    paths = save_models({"w": tensor([1.0])}, {"w": tensor([2])})
    assert "float32 in '0.pt', but int64 in '1.pt'" in refused(*paths, "-o", "x", kind="mismatch")


def test_accumulating_in_float64():
    values = [tensor([2.0**24]), tensor([1.0]), tensor([1.0]), tensor([2.0])]
    assert mean_of(values) == (2**24 + 2) / 4
    assert_same(mean_of(values, "--accumulate", "float64"), tensor([(2**24 + 4) / 4]))


def test_a_wide_sum_is_rounded_once():
    # Just above a tie of bfloat16. By way of float32 it would become the tie, and go down to 1.
    value = tensor([1 + 2.0**-8 + 2.0**-40], dtype=torch.float64)
    assert mean_of([value], "--dtype", "bfloat16").item() == 1 + 2.0**-7


def test_float32_from_half_is_fairseqs_result():
    halves = [torch.randn(1000).half() for _ in range(3)]
    assert_same(mean_of(halves, "--dtype", "float32"), sequential_mean([h.float() for h in halves]))


@pytest.mark.parametrize("dtype", FLOATS[2:] + FLOAT8)
def test_a_cast_touches_only_floating_weights(dtype):
    models = [{"w": torch.randn(100), "n": tensor([3])} for _ in range(3)]
    found = average(save_models(*models), "--dtype", dtype)["model"]
    mean = sequential_mean([model["w"] for model in models])
    assert_same(found, {"w": mean.to(dtype), "n": tensor([3])})


def test_a_cast_that_overflows_clamps_and_warns():
    paths = save_models({"w": tensor([-1e30, 1.0])})
    assert "clamped" in ckavg(*paths, "-o", "out.pt", "--dtype", "fp16")["warnings"][0]
    assert_same(load("out.pt")["model"]["w"], tensor([-65504, 1.0]).half())


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        (["--weights", "1,1,2,4"], [0.125, 0.125, 0.25, 0.5]),
        (["--weights", "-1,0,0,2"], [-1, 0, 0, 2]),
        (["--weights=1,1,1,1", "--no-normalize"], [1, 1, 1, 1]),
        (["--weighting", "uniform"], [0.25] * 4),
        (["--weighting", "ramp"], [0.1, 0.2, 0.3, 0.4]),
        (["--weighting", "ema:0.5"], [1 / 15, 2 / 15, 4 / 15, 8 / 15]),
        (["--weighting", "wsm"], [0.5, 0.207, 0.159, 0.134]),
    ],
)
def test_weights(options, shares):
    result = ckavg(*save_models(*({"w": row} for row in torch.eye(4))), "-o", "out.pt", *options)
    assert [item["weight"] for item in result["inputs"]] == pytest.approx(shares, abs=5e-4)
    assert load("out.pt")["model"]["w"].tolist() == pytest.approx(shares, abs=5e-4)


@pytest.mark.parametrize(
    "options",
    [
        ["--weights", "0.1,0.2,0.7"],
        ["--weighting", "wsm"],
        ["--weights=.3,.3,.4", "--no-normalize"],
    ],
)
def test_shared_integers_survive_any_weights(options):
    shared = tensor([2**63 - 1, -(2**63), 7, -7])
    assert_same(mean_of([shared] * 3, *options), shared)


def test_weighted_integers_are_exact():
    assert mean_of([tensor(0), tensor(10)], "--weights", "0.1,0.9") == 9
    for scale in ("", "e-300", "e-20", "e+20", "e+300"):
        assert mean_of([tensor(3), tensor(6)], "--weights", f"1{scale},2{scale}") == 5
    assert mean_of([tensor(3), tensor(6)], "--weights", "1,2", "--no-normalize") == 15
    assert mean_of([tensor(3), tensor(6)], "--integers", "keep") == 3


def test_the_bytes_do_not_depend_on_threads_or_the_outputs_name():
    paths = save_models(*({"a": torch.randn(700, 999), "b": torch.randn(5)} for _ in range(3)))
    for threads in (1, 2, 7):
        ckavg(*paths, "-o", f"by{threads}.pt", "--threads", threads)
    assert len({path.read_bytes() for path in Path().glob("by*.pt")}) == 1
