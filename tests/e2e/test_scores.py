"""Scores from logs, from files beside the checkpoints, and from a user's own table."""

import json
import resource
from pathlib import Path

import numpy
import pytest
import torch

from checkpoints import save
from command import ckavg, codes, refused, run
from event_files import field, record, restart, scalar
from manual import follow

LOSSES = (0.9, 0.3, 0.4, 0.6)
EVENTS = "run/events.out.tfevents.1.host"


def write_run(numbers=(1, 2, 3, 4), name="epoch_{}.pt", **stored):
    for number in numbers:
        state = {key: number + offset for key, offset in stored.items()}
        save(
            "run/" + name.format(number), {"model": {"w": torch.full((2,), 1.0 * number)}, **state}
        )


def best(*options, warnings=()):
    result = ckavg("run", "--best", 2, *options, "-o", "out.pt", "--dry-run")
    assert codes(result) == list(warnings), result["warnings"]
    return [item["step"] for item in result["inputs"]]


def write_csv(rows, header="epoch,val_loss", name="run/log.csv"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def test_the_manuals_table():
    write_run()
    follow("docs/scores.md", "Your own table")
    assert torch.load("average.pt")["model"]["w"][0] == 2.5


def test_each_score_says_where_it_came_from():
    write_run()
    write_csv(enumerate(LOSSES, 1))
    source = "'val_loss' in 'run/log.csv' at epoch 2"
    first = ckavg("run", "--best", 2, "-o", "out.pt")["scores"][0]
    assert first == {"path": "run/epoch_2.pt", "metric": "val_loss", "value": 0.3, "source": source}
    assert source in run("run", "--best", 2, "-o", "out.pt", "--dry-run").stderr
    second = ckavg("inspect", "run")["checkpoints"][1]
    assert (second["metrics"], second["metric_sources"]) == (
        {"val_loss": 0.3},
        {"val_loss": source},
    )


TABLES = {
    "semicolons": "epoch;val_loss\r\n1;0,9\r\n2;0,3\r\n3;0,4\r\n4;0,6\r\n",
    "a declared separator": "sep=;\nepoch;val_loss\n1;9,0E-01\n2;3,0E-01\n3;0,4\n4;0,6",
    "quoted commas": '"epoch","val_loss"\n"1","0,9"\n"2","0,3"\n"3","0,4"\n"4","0,6"\n',
    "tabs and old line ends": "epoch\tval_loss\r1\t0.9\r2\t0.3\r3\t0.4\r4\t0.6\r",
    "titles and gaps": (
        "My results,,\n,,\n Epoch , Val Loss ,\n1.0,0.9,\n,,\n2.0,0.3,\n3,.4,\n4,0.6,\n,,\n"
    ),
    "percentages": "epoch,val_loss\n1,0.9\n2,30%\n3,40 %\n4,0.6\n",
    "thousands": 'epoch,val_loss\n1,"1,900.5"\n2,300\n3,"1,000.25"\n4,1 600.5\n',
    "a note of two lines": 'epoch,note,val_loss\n1,"a, ""b""\nc",0.9\n2,,0.3\n3,é,0.4\n4,,0.6\n',
    "names": (
        "val_loss,which\n0.9,epoch_1\n0.3,C:\\run\\EPOCH_2.PT\n0.4,/old/epoch_3.pt\n0.6,epoch_4.pt\n"
    ),
    "any heading": "file,mine\nepoch_1.pt,9\nepoch_2.pt,3\nepoch_3.pt,4\nepoch_4.pt,6\n",
    "json lines": "".join(f'{{"epoch": {n}, "val_loss": {x}}}\n' for n, x in enumerate(LOSSES, 1)),
    "a json list": json.dumps(
        [{"epoch": n, "val_loss": x} for n, x in enumerate(LOSSES, 1)], indent=2
    ),
    "json columns": json.dumps({"epoch": [1, 2, 3, 4], "val_loss": LOSSES}),
    "json by name": json.dumps({f"epoch_{n}.pt": {"val_loss": x} for n, x in enumerate(LOSSES, 1)}),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it(form):
    write_run()
    Path("run/log.csv").write_text(
        "epoch,val_loss\n1,0\n2,1\n3,1\n4,0\n"
    )  # The table overrides this.
    name = "table.json" if "json" in form else "table.csv"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        Path(name).write_bytes(TABLES[form].encode(encoding))
        assert best("--metrics-from", name, "--minimize") == [2, 3], encoding


@pytest.mark.parametrize(
    ("text", "kind", "said"),
    [
        ('epoch,val_loss\n1,"1,234"\n2,999\n', "selection", "'1,234'"),
        ("step,val_loss\n500,0.1\n1.000,0.2\n", "corrupt", "line 3 has the step '1.000'"),
        ("epoch,val_loss\n1,0,9\n2,0,3\n", "corrupt", "line 2 has more cells"),
        ("1,0.9\n2,0.3\n", "selection", "needs a header"),
        ("epoch,val_loss\n7,0.9\n8,0.3\n", "selection", "at no step or epoch of a checkpoint"),
        ("epoch,val_loss,val_acc\n1,0.9,0.1\n2,0.3,0.2\n", "selection", "'val_acc', 'val_loss'"),
    ],
)
def test_a_table_that_would_need_a_guess(text, kind, said):
    write_run()
    Path("table.csv").write_text(text)
    assert said in refused("run", "--best", 1, "--metrics-from", "table.csv", "-o", "x", kind=kind)


def test_metrics_from_needs_a_file_and_a_choice_by_metric():
    write_run()
    assert "none.csv" in refused(
        "run", "--best", 1, "--metrics-from", "none.csv", "-o", "x", kind="io"
    )
    refused("run", "--last", 1, "--metrics-from", "none.csv", "-o", "x", kind="usage")


@pytest.mark.parametrize(
    ("kept", "rows", "stored", "expected", "warnings"),
    [
        ((1, 2, 3, 4), (1, 2, 3, 4), {}, [2, 3], []),
        ((0, 1, 2, 3), (0, 1, 2, 3), {}, [1, 2], []),
        ((0, 1, 2, 3), (1, 2, 3, 4), {}, [1, 2], []),
        ((1, 2, 3, 4), (0, 1, 2, 3), {"epoch": -1}, [2, 3], []),
        ((2, 3), (0, 1, 2, 3), {"epoch": 0}, [2, 3], []),
        ((10, 20, 30, 40), (9, 19, 29, 39), {}, [20, 30], []),
        # The row at 0 may be an evaluation before training.
        ((1, 2, 3, 4), (0, 1, 2, 3), {}, [2, 3], ["doubtful-score"]),
        # The newest has not been evaluated.
        ((1, 2, 3, 4, 5), (1, 2, 3, 4), {}, [2, 3], ["no-score"]),
        # These checkpoints fit the rows with either offset.
        ((1, 2), (0, 1, 2, 3), {}, None, []),
        ((2, 3), (1, 2, 3, 4), {}, None, []),
    ],
)
def test_an_offset_is_taken_only_from_evidence(kept, rows, stored, expected, warnings):
    write_run(kept, **stored)
    write_csv(zip(rows, LOSSES))
    if expected:
        assert best(warnings=warnings) == expected
    else:
        assert "could be that of" in refused("run", "--best", 2, "-o", "x", kind="selection")


def test_a_log_of_every_step_is_not_taken_for_epochs():
    write_run()
    Path(EVENTS).write_bytes(b"".join(scalar("val_loss", n, 1 / n) for n in range(1, 400)))
    assert "no step or epoch" in refused("run", "--best", 2, "-o", "x", kind="selection")


def test_a_later_row_wins_even_if_it_is_nan():
    write_run()
    rows = [
        {"epoch": n, "val_loss": x} for n, x in [*enumerate(LOSSES, 1), (2, float("nan")), (3, 0.7)]
    ]
    rows.append({"epoch": 4, "val_loss": None, "train_loss": 0.1})
    Path("run/log.txt").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"epoch": 1, "val_'
    )
    assert best() == [4, 3]


def test_two_trainings_in_one_log_and_two_logs_that_disagree():
    write_run()
    write_csv([*enumerate(LOSSES[::-1], 1), *enumerate(LOSSES, 1)])
    assert best(warnings=["doubtful-score"]) == [2, 3]
    write_csv(enumerate(LOSSES, 1))
    write_csv(enumerate(LOSSES[::-1], 1), name="run/other.csv")
    assert "different values" in refused("run", "--best", 2, "-o", "x", kind="selection")
    assert best("--metrics-from", "run/log.csv") == [2, 3]


def test_event_files_are_ordered_by_time_and_survive_damage():
    write_run()
    first = b"".join(scalar("val_loss", n, x, time=n) for n, x in enumerate(LOSSES, 1))
    Path("run/events.out.tfevents.9.host").write_bytes(first + scalar("val_loss", 1, 0.0, 5)[:-3])
    Path("run/events.out.tfevents.12.host").write_bytes(scalar("val_loss", 4, 0.1, time=9))
    assert best() == [4, 2]
    Path("run/events.out.tfevents.12.host").write_bytes(
        restart(3, 8) + scalar("val_loss", 3, 0.1, 9)
    )
    assert best(warnings=["no-score"]) == [3, 2]
    Path("run/events.out.tfevents.12.host").unlink()
    Path("run/events.out.tfevents.9.host").write_bytes(first + first[:30] + b"?" + first[31:])
    assert "doubtful-score" in codes(ckavg("run", "--best", 1, "-o", "out.pt"))


@pytest.mark.heavy
def test_an_event_file_of_a_gigabyte_is_streamed():
    write_run((1000, 2000, 3000), "step_{}.pt")
    image = field(5, field(1, field(1, b"sample") + field(4, bytes(50_000))))
    block = (
        b"".join(scalar("train_loss", step, 0.5) for step in range(1, 500))
        + record(1, 0, image) * 20
    )
    with open(EVENTS, "wb") as log:
        for step, loss in (1000, 0.2), (2000, 0.1), (3000, 0.3):
            log.writelines([block] * 330)
            log.write(scalar("val_loss", step, loss))
    assert Path(EVENTS).stat().st_size > 10**9

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (64 * 2**20,) * 2)

    result = ckavg("run", "--best", 2, "--threads", 1, "-o", "out.pt", preexec_fn=cap)
    assert [item["step"] for item in result["inputs"]] == [2000, 1000]


@pytest.mark.parametrize(
    "line",
    [
        "Steps: {n}\tloss: 9.0\tval_loss: {x}\tLR: 0.0001\t*",
        "2024-05-01 12:00:01,123 INFO Epoch [{n}/10], Train Loss: 9.0, Val Loss: {x}.",
        "\x1b[32mepoch {n}\x1b[0m | train: loss=9.0 | valid: loss={x} (best 0.1)",
        "{{'epoch': {n}, 'val_loss': {x}}}",
    ],
)
def test_lines_of_fields(line):
    write_run(name="{}.ckpt")
    Path("run/train.log").write_text(
        "".join(line.format(n=n, x=x) + "\n" for n, x in enumerate(LOSSES, 1))
    )
    assert best("--metric", "val_loss") == [2, 3]


def test_numbers_under_any_key_and_in_a_file_beside():
    for n, loss in enumerate(LOSSES, 1):
        state = {"model": {"w": torch.ones(2) * n}, "a": {"b": {"quality": -loss}}, "max_acc": n}
        save(f"run/model_{n:03}.pt", state)
        Path(f"run/meta_{n}.yaml").write_text(f"scores:\n  val_bpb: {loss}\n")
    assert best("--metric", "quality", "--maximize") == best() == [2, 3]
    assert best("--metric", "max_acc", warnings=["doubtful-score"]) == [4, 3]
    Path("run/meta_2.yaml").write_text("scores: [")
    assert best(warnings=["no-score"]) == [3, 4]


def test_scores_in_names_with_no_label_or_a_changed_sign():
    for n, loss in enumerate(LOSSES, 1):
        save(f"run/{n:02}-{loss:.2f}.pt", {"w": torch.ones(2) * n})
        save(f"signed/model_{n}_val_loss={-loss}.pt", {"w": torch.ones(2) * n})
    assert best("--minimize") == [2, 3]
    assert "--maximize" in refused("run", "--best", 2, "-o", "x", kind="usage")
    assert codes(ckavg("signed", "--best", 2, "-o", "out.pt")) == ["doubtful-score"]


def test_numpy_scalars_are_the_step_and_the_score_and_stay_the_donors():
    Path("run").mkdir()
    for n, loss in enumerate(LOSSES, 1):
        numpy.savez(
            f"run/{'abcd'[-n]}.npz", w=numpy.ones(2) * n, scale=1.0 * n, epoch=n, val_loss=loss
        )
    ckavg("run", "--best", 2, "-o", "out.npz", "--strict")
    found = numpy.load("out.npz")
    assert [found[key].item(0) for key in found] == [2.5, 2.5, 2, 0.3]


def test_wenets_yaml_with_quotes_or_cut_short():
    for n, loss in enumerate(LOSSES, 1):
        save(f"run/epoch_{n}.pt", {"w": torch.ones(2) * n})
        Path(f"run/epoch_{n}.yaml").write_text(
            f"epoch: {n}\nloss_dict:\n  acc: 0.5\n  loss: '{loss}'\n"
        )
    assert best() == [2, 3]
    Path("run/epoch_2.yaml").write_text("epoch: 2\nloss_dict:\n  acc: 0.5\n")
    assert best(warnings=["unfinished-save"]) == [3, 4]


@pytest.mark.parametrize("steps_in_an_epoch", [2, 3, 10])
@pytest.mark.parametrize("first_epoch", [0, 1])
def test_the_steps_of_a_log_are_not_silently_taken_for_epochs(steps_in_an_epoch, first_epoch):
    write_run(range(first_epoch, first_epoch + 4))
    steps = range(1, 4 * steps_in_an_epoch + 1)
    write_csv([(step, 1 / step + step % 3) for step in steps], "step,loss")
    result = json.loads(run("run", "--best", 2, "-o", "out.pt", "--json").stdout)
    assert "error" in result or result["warnings"], result["scores"]
