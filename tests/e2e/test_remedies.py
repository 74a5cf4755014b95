"""Follows the options that each warning or error prints, and checks the model that results.

A test here fails if some message in src/ recommends an option that no case follows.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import load, save
from command import ROOT, run
from layouts import write_hdf5, write_zero

CASES = []


def case(*options):
    """`options` are those that the message must print, and that are added to the command."""

    def register(function):
        CASES.append(pytest.param(function, options, id=function.__name__))
        return function

    return register


def net(n, prefix=""):
    return {
        prefix + "fc.weight": torch.arange(16.0).view(4, 4) + n,
        prefix + "fc.bias": torch.full((4,), 1.0 * n),
    }


def write_run(state_of, name="run/epoch_{}.pt", numbers=(1, 2, 3)):
    return [save(name.format(n), state_of(n)) for n in numbers]


def biases(state):
    """The first element of every bias in a checkpoint."""
    if isinstance(state, dict):
        found = [t[0].item() for name, t in state.items() if str(name).endswith("fc.bias")]
        return found + [bias for value in state.values() for bias in biases(value)]
    return []


# Each case writes the inputs, and returns the command and the biases that the output must have. A
# third item gives the arguments of options for which the message has only a placeholder or none.


@case("--key")
def other_weights_beside_the_weights_alone():
    write_run(lambda n: {"model": net(n), "ema": net(n / 2)})
    return "run --last 3 --format torch", [2, 1]


@case("--key")
def an_ema_under_fairseqs_flags():
    paths = write_run(lambda n: {"model": net(n), "ema": net(n / 2)})
    return "--inputs " + " ".join(paths), [2, 1]


@case("--key")
def a_key_that_leaves_out_what_the_loader_reads():
    write_run(lambda n: {"state_dict": net(n), "state_dict_ema": net(n / 2)})
    return "run --last 3 --key state_dict", [2, 1]


@case("--key")
def several_sets_for_the_weights_alone():
    write_run(lambda n: {"G": net(n), "my D": net(n / 2)})
    return "run --last 3 --format torch", [2, 1]


@case("--pattern")
def two_series():
    write_run(net, "run/D+_{}.pt")
    write_run(lambda n: net(10 * n), "run/G_{}.pt")
    return "run --last 3", [2]


@case("--last")
def a_run_as_an_input():
    write_run(net)
    return "run", [2.5], {"--last": "2"}


@case("--best")
def a_run_as_an_input_to_rank():
    write_run(lambda n: {"model": net(n), "loss": n})
    return "run", [1.5], {"--best": "2"}


@case("--last")
def an_old_best_file():
    write_run(lambda n: {"model": net(n), "epoch": n}, numbers=(49, 50))
    save("run/best.pt", {"model": net(2), "epoch": 2})
    return "run --last 3", [49.5]


@case("--last")
def inputs_out_of_order():
    paths = write_run(lambda n: net(6 * n))
    return " ".join(paths[::-1]) + " --weighting ramp", [14]


@case("--allow-fewer")
def too_few():
    write_run(net)
    return "run --last 5", [2]


@case("--metric")
def several_metrics():
    write_run(lambda n: {"model": net(n), "val_acc": n, "val_loss": n})
    return "run --best 2", [2.5], {"--metric": "val_acc"}


@case("--maximize")
def a_negated_loss():
    write_run(lambda n: {"model": net(n), "val_loss": -1 / n})
    return "run --best 2", [2.5]


@case("--minimize")
def an_unknown_direction():
    write_run(lambda n: {"model": net(n), "cost": n})
    return "run --best 2 --metric cost", [1.5]


@case("--metrics-from")
def rows_that_fit_in_two_ways():
    write_run(net, numbers=(2, 3, 4))
    Path("run/log.csv").write_text("epoch,val_loss\n" + "".join(f"{n},{n}\n" for n in range(9)))
    Path("table.csv").write_text("name,val_loss\nepoch_2.pt,3\nepoch_3.pt,2\nepoch_4.pt,1\n")
    return "run --best 2", [3.5], {"--metrics-from": "table.csv"}


@case("--until")
def an_unfinished_save():
    for n in (1, 2, 3):
        Path(f"run/checkpoint-{n}").mkdir(parents=True)
        save_file(net(n), f"run/checkpoint-{n}/model.safetensors")
        if n < 3:
            Path(f"run/checkpoint-{n}/trainer_state.json").write_text(f'{{"global_step": {n}}}')
    return "run --last 2", [1.5], {"--until": "2"}


@case("--since")
def a_first_step_that_stands_for_deleted_checkpoints():
    write_run(net, "run/step_{}.pt", (101, 102, 103))
    return "run --last 3 --weighting steps", [102], {"--since": "100"}


@case("--per-run")
def two_runs_weighed_by_step():
    for folder, shift in ("a", 0), ("b", 4):
        write_run(lambda n, shift=shift: net(n + shift), folder + "/step_{}.pt", (1,))
    return "a/step_1.pt b/step_1.pt --weighting steps", [3]


@case("--integers")
def a_pointer():
    write_run(lambda n: {**net(n), "pointer": torch.tensor(5 * n % 8)})
    return "run --last 3", [2]


@case("--exclude")
def a_head_of_another_shape():
    write_run(lambda n: {**net(n), "head": torch.ones(n, 2)})
    return "run --last 3", [2], {"--exclude": "head"}


@case("--align")
def a_base_and_its_fine_tune():
    return f"{save('tuned.pt', net(1, 'base.'))} {save('base.pt', net(3))}", [2]


@case("--rename")
def names_that_do_not_align():
    other = {name.replace("fc", "dense"): tensor for name, tensor in net(3).items()}
    other = {name.replace("bias", "b").replace("weight", "w"): t for name, t in other.items()}
    rule = r"dense\.w$=fc.weight' --rename 'dense\.b$=fc.bias"
    return f"{save('a.pt', net(1))} {save('b.pt', other)} --align", [2], {"--rename": f"'{rule}'"}


@case("--missing")
def a_layer_that_one_input_lacks():
    paths = [save(f"{n}.pt", {**net(1, "a."), **net(1, "b."), **net(n, "c.")}) for n in (1, 3)]
    return " ".join([*paths, save("base.pt", {**net(1, "a."), **net(1, "b.")}), "--align"]), [
        1,
        1,
        2,
    ]


@case("--metadata-from")
def a_head_that_only_the_second_input_has():
    tuned = {**net(3), "classifier.weight": torch.ones(2, 4)}
    return f"{save('base.pt', net(1))} {save('tuned.pt', tuned)} --align", [2]


@case("--lora")
def adapters_of_different_ranks():
    for n in (1, 3):
        factors = {
            "lora_q.lora_down.weight": torch.ones(n, 4),
            "lora_q.lora_up.weight": torch.ones(4, n),
        }
        save(f"{n}.pt", {**factors, "lora_q.alpha": torch.tensor(1.0 * n), **net(n)})
    return "1.pt 3.pt", [2]


@case("--format")
def a_cast_of_zero_shards():
    for n in (1, 3):
        write_zero(net(n), f"global_step{n}", 2)
    return "global_step1 global_step3 --dtype float16", [2]


@case("--format")
def a_cast_of_a_keras_file():
    for n in (1, 3):
        write_hdf5(net(n), f"{n}.h5")
    return "1.h5 3.h5 --dtype float16", [2]


@case("--overwrite")
def a_folder_in_the_way():
    for n in (1, 3):
        Path(f"in{n}").mkdir()
        save_file(net(n), f"in{n}/model.safetensors")
    Path("out").mkdir()
    save_file(net(0), "out/model.safetensors")
    return "in1 in3", [2]


def complaints(words):
    result = json.loads(run(*words, "-o", "out", "--json").stdout)
    return [result["error"]["message"]] if "error" in result else result["warnings"]


def printed_arguments(message, option, given):
    """The option as the message spells it, with its argument. Only --key is repeated."""
    if option in given:
        return [option, *shlex.split(given[option])]
    if option in (
        "--allow-fewer",
        "--maximize",
        "--minimize",
        "--align",
        "--per-run",
        "--overwrite",
    ):
        return [option]
    found = re.findall(rf"{option} ('[^']*'|[\w.]*\w)", message)
    return [
        word
        for text in (found if option == "--key" else found[:1])
        for word in (option, *shlex.split(text))
    ]


def read_output():
    path = Path("out/model.safetensors") if Path("out").is_dir() else Path("out")
    is_torch = path.read_bytes().startswith(b"PK")
    return load(path) if is_torch else load_file(path)


@pytest.mark.parametrize(("write_inputs", "options"), CASES)
def test_the_printed_remedy_gives_the_right_model(write_inputs, options):
    command, expected, *given = write_inputs()
    words = shlex.split(command)
    (message,) = complaints(words)
    for option in options:
        assert option in message
        if option in words and option != "--key":
            del words[words.index(option) : words.index(option) + 2]
        words += printed_arguments(message, option, given[0] if given else {})
    assert complaints(words) == []
    assert biases(read_output()) == pytest.approx(expected)


def test_every_recommended_option_is_followed():
    recommends = re.compile(r"(?:[Aa]dd|[Uu]se|with|one of:) (--[a-z-]+)")
    printed = set()
    for folder in ("select", "plan", "formats", "publish", "frameworks", "commands/average"):
        for path in (ROOT / "src" / folder).rglob("*.cpp"):
            code = re.sub(r"//.*", "", path.read_text())
            printed.update(recommends.findall(re.sub(r'"\s+"', "", code)))
    followed = {option for row in CASES for option in row.values[1]} | {"--base"}
    # These are named as what another option does not go with, or as a step that was left out. The
    # flag --no-load-optim is Megatron's.
    others = {"--drop-optimizer", "--weights", "--part", "--no-load-optim"}
    assert printed - followed <= others and len(printed) > 15


def test_the_remedy_for_a_base_beside_its_adapter():
    factors = {
        "lora_unet_fc.lora_down.weight": torch.ones(1, 4),
        "lora_unet_fc.lora_up.weight": torch.ones(4, 1),
    }
    (message,) = complaints([save("base.pt", net(0)), save("lora.pt", factors)])
    assert complaints(["lora.pt", *printed_arguments(message, "--base", {})]) == []
    assert read_output()["fc.weight"].equal(net(1)["fc.weight"])
