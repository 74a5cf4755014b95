"""hf:// against a stand-in for the Hub, and against a cache that huggingface_hub itself fills."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import assert_mean
from command import ckavg, codes, refused, run, snapshot
from formats import read_shards, write_shards
from hub import Hub

URL = "hf://org/model"


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setenv("HF_ENDPOINT", hub.site.url + "/")
    with hub.site, hub.storage:
        yield hub


def push(hub, *branches, size=100):
    """Gives each branch's model. They lie close together, as those of one training do."""
    base, models = torch.randn(2, size, size), {}
    for branch in branches:
        models[branch] = dict(zip("ab", base + torch.randn_like(base) / 100))
        folder = write_shards(models[branch], f"pushed/{len(hub.commits)}")
        Path(folder, "config.json").write_text('{"model_type": "toy"}')
        Path(folder, "notes é").mkdir()
        Path(folder, "notes é/a=b c.txt").touch()
        hub.push(branch, folder)
    return models


def test_a_repository_is_a_folder(hub):
    models = push(hub, "main", "other/one")
    result = ckavg(URL, f"{URL}@other%2Fone", "-o", "out")
    assert_mean(read_shards("out"), list(models.values()))
    assert snapshot("out/notes é") == {"a=b c.txt": b""} and codes(result) == []
    shard = "model-00001-of-00002.safetensors"
    assert (
        ckavg("diff", f"{URL}@{hub.branches['main']}/{shard}", f"pushed/0/{shard}")["changed"] == 0
    )


@pytest.mark.parametrize("scheme", ["step{}", "stage1-step{}-tokens5B"])
def test_a_run_of_branches(hub, scheme):
    names = [scheme.format(step) for step in (0, 1, 512, *range(1000, 31_000, 1000))]
    models = push(hub, "main", "fp16", *sorted(names), size=20)
    result = ckavg(URL, "--last", 2, "--until", 10_000, "-o", "out")
    chosen = [scheme.format(step) for step in (10_000, 9000)]
    assert [item["path"] for item in result["inputs"]] == [f"{URL}@{name}" for name in chosen]
    assert_mean(read_shards("out"), [models[name] for name in chosen])
    assert codes(result) == [] and "'fp16'" in " ".join(result["notes"])
    # The Hub allows 500 such calls in five minutes.
    assert sum("/api/" in path for _, path, _ in hub.site.requests) < 25


def test_without_step_branches_the_run_is_the_folder(hub):
    models = [{"w": torch.full((2,), float(step))} for step in (1, 2, 4)]
    for step, model in enumerate(models):
        write_shards(model, f"repository/checkpoint-{step}", 1)
    hub.push("main", "repository")
    hub.push("v2", "repository/checkpoint-0")
    ckavg(URL, "--last", 2, "-o", "out")
    assert read_shards("out")["w"].tolist() == [3, 3]


def test_branches_with_one_hash_are_warned_of(hub):
    push(hub, "main", "step1000", "step2000")
    hub.push("step3000", "pushed/2")
    assert codes(ckavg(URL, "--last", 3, "-o", "out")) == ["same-hash"]


def test_a_push_during_the_work_changes_nothing(hub):
    models = push(hub, "main", "later")

    def answer(exchange):
        hub.answer(exchange)
        hub.branches["main"] = hub.branches["later"]

    hub.site.answer = answer
    ckavg(URL, "-o", "out")
    assert_mean(read_shards("out"), [models["main"]])


@pytest.mark.parametrize("saved_as", [None, "{}", "\ufeff{}\r\n"])
def test_the_token_goes_to_the_hub_alone(hub, saved_as):
    push(hub, "main")
    hub.token = "hf_verysecret"
    message = refused(URL, "-o", "out", kind="io")
    assert "gated" in message and "HF_TOKEN" in message
    assert "hf_wrong" not in refused(URL, "-o", "out", kind="io", env={"HF_TOKEN": "hf_wrong"})
    if saved_as:
        Path(os.environ["HF_HOME"], "token").write_bytes(saved_as.format(hub.token).encode())
    done = run(URL, "-o", "out", "--json", env={} if saved_as else {"HF_TOKEN": hub.token})
    assert done.returncode == 0 and "secret" not in done.stdout + done.stderr + str(snapshot("out"))
    assert hub.storage.requests and "verysecret" not in str(hub.storage.requests)


def test_a_token_that_cannot_be_sent_is_named_as_the_cause(hub):
    Path(os.environ["HF_HOME"], "token").write_text("hf_verysecret", encoding="utf-16")
    assert "UTF-16" in refused(URL, "-o", "out", kind="usage")


def test_a_signed_address_is_used_until_it_expires(hub):
    models = push(hub, "main", size=1000)

    def serve(exchange):
        if len(hub.storage.requests) == 20:
            hub.signature = "second-secret"
        hub.serve_blob(exchange)

    hub.storage.answer = serve
    ckavg(URL, "-o", "out", "--buffer", "1MB", "--threads", 1)
    assert_mean(read_shards("out"), [models["main"]])
    resolves = [path for _, path, _ in hub.site.requests if path.endswith(".safetensors")]
    assert len(hub.storage.requests) > 30 and 2 < len(resolves) <= 4


@pytest.mark.parametrize("as_link", [False, True])
def test_a_file_takes_as_many_resolves_whatever_its_size(hub, as_link):
    models = push(hub, "main", size=1000)
    name = "model-00001-of-00002.safetensors"
    url = f"{hub.site.url}/org/model/resolve/main/{name}" if as_link else f"{URL}/{name}"
    ckavg(url, "-o", "out", "--buffer", "1MB")
    assert load_file("out")["a"].equal(models["main"]["a"]) and len(hub.storage.requests) > 10
    resolves = [path for _, path, _ in hub.site.requests if path.endswith(name)]
    assert len(resolves) <= (3 if as_link else 1)


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=2'}, {"Retry-After": "2"}])
def test_it_waits_as_long_as_it_is_told(hub, header):
    push(hub, "main")
    times = []

    def answer(exchange):
        times.append(time.monotonic())
        exchange.reply(429, header) if len(times) == 1 else hub.answer(exchange)

    hub.site.answer = answer
    ckavg(URL, "-o", "out")
    assert times[1] - times[0] >= 2


def test_errors(hub):
    push(hub, "main")
    for url, said in [
        ("hf://org/other", "If it is private, set HF_TOKEN"),
        (f"{URL}@nope", "no such revision"),
        (f"{URL}/nope.pt", "no such file"),
    ]:
        error = json.loads(run(url, "-o", "out", "--json").stdout)["error"]
        assert error["cause"] == "missing" and said in error["message"], error
    assert "hf://ORG/NAME" in refused("hf://gpt2", "-o", "out", kind="usage")
    assert "only reads" in refused(URL, "-o", f"{URL}@new", kind="usage")
    refused(
        "ring",
        URL,
        "--save-dir",
        f"{URL}/ring",
        "--window",
        1,
        "--epoch",
        1,
        "--offset",
        1,
        kind="usage",
    )


def download(*branches):
    script = "import sys, huggingface_hub as hub\n"
    script += "for name in sys.argv[1:]: hub.snapshot_download('org/model', revision=name)"
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    subprocess.run([sys.executable, "-c", script, *branches], check=True, env=env)
    return Path(os.environ["HF_HOME"], "hub/models--org--model")


def test_the_local_cache(hub):
    models = push(hub, "main", "step9", "step10")
    hub.push("step11", "pushed/2")
    folder = download(*hub.branches)
    hub.site.requests.clear()
    ckavg(URL, f"{URL}@step9", "-o", "online")
    assert_mean(read_shards("online"), [models["main"], models["step9"]])
    assert all("/api/" in path for _, path, _ in hub.site.requests)

    hub.site.requests.clear()
    for run_named, env in [(folder, {}), (URL, {"HF_HUB_OFFLINE": "1"})]:
        ckavg(run_named, "-o", "out", env=env)
        assert_mean(read_shards("out"), [models["main"]])
        result = ckavg(run_named, "--last", 2, "--until", 10, "-o", "out", env=env)
        assert_mean(read_shards("out"), [models["step10"], models["step9"]])
        assert codes(result) == []
        assert codes(ckavg(run_named, "--last", 2, "-o", "out", env=env)) == ["same-hash"]
    assert "OFFLINE" in refused(f"{URL}@nope", "-o", "out", kind="io", env={"HF_HUB_OFFLINE": "1"})
    assert hub.site.requests == []


def test_the_cache_has_pull_requests_and_stands_in_during_an_outage(hub, monkeypatch):
    models = push(hub, "main", "refs/pr/1", "step1", "step2")
    download("main", "refs/pr/1", "step1")
    ckavg(f"{URL}@refs/pr/1", "-o", "out", env={"HF_HUB_OFFLINE": "1"})
    assert_mean(read_shards("out"), [models["refs/pr/1"]])

    monkeypatch.setenv("CKAVG_ATTEMPTS", "2")
    for down in ("/tree/", "/"):
        hub.site.answer = lambda e, down=down: e.reply(503) if down in e.path else hub.answer(e)
        assert codes(ckavg(URL, "-o", "out")) == ["from-cache"]
        assert_mean(read_shards("out"), [models["main"]])
        assert "503" in refused(f"{URL}@step2", "-o", "out", kind="io")
    assert "HF_HUB_OFFLINE" in refused(URL, "--last", 1, "-o", "out", kind="io")
