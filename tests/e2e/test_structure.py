"""Ties, layouts and where the weights are."""

import itertools
import sys
import types
from collections import OrderedDict

import numpy
import pytest
import torch

from checkpoints import (
    assert_mean,
    assert_same,
    average,
    load,
    mean_of,
    save,
    save_all,
    save_models,
    sequential_mean,
    shares_storage,
    training_state,
)
from command import ckavg, codes, refused, run


def full(value):
    return torch.full((4,), float(value))


def tied(value):
    weight = full(value)
    return OrderedDict(a=weight, b=weight.detach())


@pytest.mark.parametrize("options", [[], ["--dtype", "float16"], ["--format", "torch"]])
def test_a_tie_stays_one_storage(options):
    found = average(save_models(tied(1), tied(3)), *options)["model"]
    assert found["a"].tolist() == found["b"].tolist() == [2] * 4
    assert shares_storage(found["a"], found["b"])


def test_a_tie_in_the_donor_alone_gives_two_means():
    found = average(save_models(tied(1), {"a": full(3), "b": full(5)}))["model"]
    assert_same(found, {"a": full(2), "b": full(3)})


def test_excluding_one_name_of_a_tie_keeps_its_values():
    found = average(save_models(tied(1), tied(3)), "--exclude", "^b$")["model"]
    assert_same(found, {"a": full(2), "b": full(1)})


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "reversed_axes": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "slice": lambda t: torch.cat([t * 0, t, t * 0], 1)[:, t.shape[1] : 2 * t.shape[1]],
    "every_other": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "negated": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize("donor", LAYOUTS)
def test_each_input_is_read_through_its_own_strides(donor):
    layouts = [LAYOUTS[donor], *LAYOUTS.values()]
    values = [torch.randn(67, 33, 9, 11) for _ in layouts]
    found = mean_of([layout(value) for layout, value in zip(layouts, values)])
    assert_same(found, sequential_mean(values))
    assert found.is_contiguous(memory_format=torch.channels_last) == (donor == "channels_last")


def test_expanded_and_conjugated_views():
    row = torch.tensor([1.0, 2.0]).expand(2, 2)
    assert mean_of([row, torch.tensor([[3.0, 4], [5, 6]])]).tolist() == [[2, 3], [3, 4]]
    assert mean_of([torch.tensor([1 + 2j]).conj(), torch.tensor([3 + 6j])]).item() == 2 + 2j


def test_views_of_one_flat_buffer():
    def state(flat):
        return {"model": {"a": flat[:6].view(2, 3), "b": flat[4:]}, "flat": flat}

    states = [state(torch.randn(10)) for _ in range(3)]
    found = average(save_all(states))
    assert_mean(found["model"], [state["model"] for state in states])
    assert_same(found["flat"], sequential_mean([state["flat"] for state in states]))
    assert_same(average(save_all(states), "--key", "model")["flat"], states[0]["flat"])


@pytest.mark.parametrize(
    "alias",
    [lambda m: m, dict, lambda m: {k: v.detach() for k, v in m.items()}],
    ids=["same_dict", "same_tensor", "same_storage"],
)
def test_an_ema_that_aliases_the_weights_is_tied_to_them_unless_it_is_left_out(alias):
    models = [OrderedDict(w=full(1)), OrderedDict(w=full(3))]
    paths = save_all([{"ema": alias(model), "model": model} for model in models])
    found = average(paths)
    assert_same(found, {"ema": {"w": full(2)}, "model": {"w": full(2)}})
    assert shares_storage(found["ema"]["w"], found["model"]["w"])
    assert_same(average(paths, "--key", "model"), {"ema": {"w": full(1)}, "model": {"w": full(2)}})


def test_keys_come_in_the_donors_order():
    paths = save_models({"b": full(1), "a": full(10)}, {"a": full(30), "b": full(3)})
    assert_same(average(paths)["model"], {"b": full(2), "a": full(20)})
    assert list(average(paths, "--metadata-from", "last")["model"]) == ["a", "b"]


def test_shapes_are_never_broadcast():
    paths = save_models({"w": torch.ones(2, 3)}, {"w": torch.ones(3)})
    message = refused(*paths, "-o", "x", kind="mismatch")
    assert "'w' is [2, 3] in '0.pt', but [3] in '1.pt'" in message


def test_missing_and_extra_keys():
    many = {f"k{i}": full(1) for i in range(500)}
    paths = save_models({"w": full(1), **many}, {"w": full(3), "new": full(1)})
    message = refused(*paths, "-o", "x", kind="mismatch")
    assert "lacks 500: 'k0', 'k1', 'k2' and 497 more" in message and "1 extra: 'new'" in message
    assert "prefix" not in message
    assert_same(average(paths, "--include", "^w")["model"], {"w": full(2), **many})


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_a_wrappers_prefix_is_matched_if_it_is_the_only_difference(prefix):
    paths = save_models({"w": full(1)}, {prefix + "w": full(3)})
    assert_same(average(paths, "--strict")["model"], {"w": full(2)})
    assert_same(average(paths[::-1], "--strict")["model"], {prefix + "w": full(2)})
    paths = save_models({"w": full(1)}, {prefix + "w": full(3), prefix + "v": full(3)})
    refused(*paths, "-o", "x", kind="mismatch")


def test_all_but_the_weights_is_the_donors():
    states = [training_state(seed) for seed in (1, 2, 3)]
    found = average(save_all(states))
    assert_mean(found["model"], [state["model"] for state in states])
    assert found["model"]._metadata == states[0]["model"]._metadata
    assert_same({**found, "model": None}, {**states[0], "model": None})


def test_a_plain_dict_under_model_becomes_ordered():
    assert type(average(save_all([{"model": {"w": full(1)}}]))["model"]) is OrderedDict


def test_extra_state_is_kept():
    def model(n):
        return {
            "w": full(n),
            "a._extra_state": {"scale": full(n)},
            "b._extra_state": None,
            "c._extra_state": torch.ones(n, dtype=torch.uint8),
        }

    assert_same(average(save_models(model(1), model(3)))["model"], {**model(1), "w": full(2)})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: {"model.layer." + name: value for name, value in m.items()},
        lambda m: {"state_dict": m, "epoch": 1},
        lambda m: {"model_state_dict": m, "loss": torch.tensor(0.5)},
        lambda m: {"module": m},
        lambda m: {"my_net": m, "rng": torch.ones(9, dtype=torch.uint8)},
        lambda m: {"state": {"model": m, "teacher": {"w": full(9)}}},
        lambda m: {"model": {"encoder": m, "decoder": m}},
        lambda m: {"model": m, "generator": {"out": m["w"] * 2}},
        lambda m: [m["w"]],
        lambda m: m["w"],
    ],
)
def test_the_weights_are_found_and_the_layout_is_kept(wrap):
    assert_same(
        average(save_all([wrap({"w": full(1)}), wrap({"w": full(3)})])), wrap({"w": full(2)})
    )


def test_other_weights_are_averaged_and_can_be_selected():
    def state(n):
        return {"model": {"w": full(n)}, "extra_state": {"ema": {"w": full(10 * n)}}}

    paths = save_all([state(1), state(3)])
    assert_same(average(paths, "--strict"), state(2))
    assert "as --key leaves it out" in run(*paths, "-o", "out.pt", "--key", "model").stderr
    assert_same(load("out.pt"), {**state(1), "model": {"w": full(2)}})
    assert_same(average(paths, "--key", "extra_state.ema"), {**state(2), "model": {"w": full(1)}})
    assert_same(average(paths, "--key", "extra_state.ema", "--key", "model"), state(2))
    assert "--key model" in refused(*paths, "-o", "x", "--key", "mod", kind="selection")


def test_the_weights_alone_need_a_key_if_there_are_several_sets():
    paths = save_all([{"G": {"w": full(1)}, "D": {"w": full(1)}}])
    assert "--key G, --key D" in refused(*paths, "-o", "x.safetensors", kind="selection")


@pytest.mark.parametrize(
    "state", [{"epoch": 3}, {"model": {}}, {"model": {"mask": torch.ones(2, dtype=torch.bool)}}]
)
def test_averaging_nothing_is_an_error(state):
    assert "nothing" in refused(*save_all([state, state]), "-o", "x", kind="selection")


def test_a_pattern_that_matches_nothing_gets_a_warning():
    result = ckavg(*save_models(tied(1)), "-o", "x", "--exclude", "tpyo")
    assert "'tpyo' matches no tensor" in result["warnings"][0]


def test_numpy_weights_are_not_kept_silently():
    paths = save_models({"w": full(1), "n": numpy.ones(3)})
    assert "'model.n'" in ckavg(*paths, "-o", "x")["warnings"][0]


@pytest.mark.parametrize("options", [[], ["--dtype", "float64"]])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_module(options, zipped):
    modules = [torch.nn.LSTM(3, 3) for _ in range(2)]
    paths = save_all([{"model": m} for m in modules], _use_new_zipfile_serialization=zipped)
    found = average(paths, *options)["model"]
    for name, weight in found.named_parameters():
        expected = sequential_mean([getattr(m, name).to(weight.dtype) for m in modules])
        assert_same(weight, expected)
        assert type(weight) is torch.nn.Parameter and weight.requires_grad
        assert any(weight is flat for flat in found._flat_weights)


def test_a_tensors_attributes_survive_a_cast():
    weight = full(1)
    weight.note = "kept"
    found = mean_of([weight, full(3)], "--dtype", "bfloat16")
    assert found.note == "kept"
    assert_same(found, full(2).bfloat16())


@pytest.mark.parametrize(
    "encode",
    [lambda t: t.to_sparse(), lambda t: torch.quantize_per_tensor(t, t[0].item(), 0, torch.qint8)],
    ids=["sparse", "quantised"],
)
def test_codes_are_kept_only_if_all_agree(encode):
    found = average(save_models(*({"w": full(n), "q": encode(full(5))} for n in (1, 3))))["model"]
    assert found["w"].tolist() == [2] * 4 and str(found["q"]) == str(encode(full(5)))

    paths = save_models(*({"w": full(n), "q": encode(full(n))} for n in (1, 3)))
    message = refused(*paths, "-o", "x", kind="unsupported")
    assert "'q'" in message and "--exclude" in message
    assert str(average(paths, "--exclude", "q")["model"]["q"]) == str(encode(full(1)))


def test_dropping_the_optimizer():
    states = [training_state(seed) for seed in (1, 2)]
    result = ckavg(*save_all(states), "-o", "out.pt", "--drop-optimizer")
    found = load("out.pt")
    assert list(found) == ["model", "step"]
    assert_mean(found["model"], [state["model"] for state in states])
    assert result["tensors"] == {"averaged": 9, "kept": 0, "dropped": 15}


class Head(torch.nn.Module):
    """Its child's name is one that a dict of models could have, and it holds a weight twice."""

    def __init__(self, value):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        self.head = torch.nn.Linear(2, 2)
        self.head.weight = self.model[0].weight
        self.shortcuts = [self.model[1].weight]
        for parameter in self.parameters():
            parameter.data.fill_(value)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"anything": m, "epoch": 1}])
def test_a_pickled_module_is_one_model(wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(Head=Head))
    assert codes(ckavg(*save_all([wrap(Head(1)), wrap(Head(3))]), "-o", "out.pt")) == []
    found = load("out.pt")
    found = found["anything"] if isinstance(found, dict) else found
    assert all(weight.eq(2).all() for weight in [*found.parameters(), *found.shortcuts])
    assert found.head.weight is found.model[0].weight


def test_a_modules_plain_attributes():
    def module(value, scale):
        layer = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))
        layer.scale, layer.cache = full(scale), torch.ones(value)
        return torch.nn.Sequential(layer)

    assert codes(ckavg(*save_all([module(2, 1), module(3, 1)]), "-o", "out.pt")) == []
    (warning,) = ckavg(*save_all([module(2, 1), module(3, 5)]), "-o", "out.pt")["warnings"]
    assert "'0.scale'" in warning


def test_yolos_loader_reads_the_average():
    def state(model, ema):
        layers = [value and torch.nn.Linear(2, 2) for value in (model, ema)]
        for layer, value in zip(layers, (model, ema)):
            if layer:
                torch.nn.init.constant_(layer.weight, value)
        return {"best_fitness": None, "model": layers[0], "ema": layers[1]}

    # YOLOv5 saves both and Ultralytics only the EMA, which becomes the model when training ends.
    for states in itertools.permutations([state(70, 1), state(None, 2), state(6, None)]):
        assert codes(ckavg(*save_all(states), "-o", "out.pt")) == []
        found = load("out.pt")
        assert (found["ema"] or found["model"]).weight.eq(3).all()


def test_fairseqs_flags_leave_an_ema_as_fairseq_does():
    paths = save_all(
        [{"best_fitness": 1, "model": {"w": full(n)}, "ema": {"w": full(n)}} for n in (1, 3)]
    )
    assert average(paths)["ema"]["w"][0] == 2
    assert codes(ckavg("--inputs", *paths, "--output", "out.pt")) == ["weights-not-averaged"]
    assert_same(load("out.pt"), {"best_fitness": 1, "model": {"w": full(2)}, "ema": {"w": full(1)}})


def test_deepspeeds_placeholders_are_refused_by_name():
    state = {"module": {"w": torch.empty(0), "buffer": full(1)}, "ds_version": "0.7.3"}
    assert "ZeRO stage 3" in refused(*save_all([state, state]), "-o", "x", kind="unsupported")


def test_a_legacy_file_of_protocol_1():
    options = {"pickle_protocol": 1, "_use_new_zipfile_serialization": False}
    paths = save_all([{"model": {"w": full(n)}, "done": True} for n in (1, 3)], **options)
    assert_same(average(paths), {"model": {"w": full(2)}, "done": True})


@pytest.mark.parametrize(
    ("names", "has_twin"), [(("running_mean", "running_variance"), False), (("a", "b"), True)]
)
def test_a_module_of_one_feature_is_averaged_with_the_model(names, has_twin):
    """A critic's normaliser holds only single numbers, as a log does, but belongs to the critic."""
    start = torch.randn(8, 8)

    def state(step):
        def normaliser(features):
            return {name: torch.linspace(1, 2, features) + step / 100 for name in names}

        twin = {"inputs": normaliser(5)} if has_twin else {}
        return {"model": {"w": start + step / 100}, "value": normaliser(1), **twin}

    states = [state(2), state(1)]
    ckavg(*(save(f"{i}.pt", item) for i, item in enumerate(states)), "-o", "out.pt", "--strict")
    assert_mean(load("out.pt")["value"], [item["value"] for item in states])
