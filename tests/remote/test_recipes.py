"""The manual's examples that have URLs."""

import json
from pathlib import Path

import pytest
import torch

from checkpoints import load, save
from formats import read_shards, write_shards
from hub import Hub
from manual import follow


def full(number):
    return {"w": torch.full((2, 2), float(number))}


@pytest.fixture
def named_bucket(bucket):
    """It is called "bucket", and has a Trainer's run whose best checkpoints are its first."""
    bucket.name = "bucket"
    if "bucket" not in [item["Name"] for item in bucket.client.list_buckets()["Buckets"]]:
        bucket.client.create_bucket(Bucket="bucket")
    for step in range(1, 7):
        folder = write_shards(full(step), f"runs/bert/checkpoint-{step}", 1)
        log = [{"step": earlier, "eval_loss": earlier} for earlier in range(1, step + 1)]
        state = {"global_step": step, "log_history": log}
        Path(folder, "trainer_state.json").write_text(json.dumps(state))
    bucket.upload("runs/bert")
    return bucket


def test_the_readme(named_bucket):
    for name, number in zip("abc", (1, 2, 6)):
        save(f"{name}.pt", full(number))
    follow("README.md", "Using it")
    assert load("average.pt")["w"][0, 0] == 3 and read_shards("average")["w"][0, 0] == 2
    assert read_shards(named_bucket.download("average"))["w"][0, 0] == 4


def test_the_page_on_urls(named_bucket, monkeypatch):
    for name, number in ("A", 1), ("B", 4):
        named_bucket.upload(save(name, full(number)))
        where = {"Bucket": "bucket", "Key": name}
        link = named_bucket.client.generate_presigned_url("get_object", where)
        monkeypatch.setenv(f"URL_OF_{name}", link)
    hub = Hub()
    monkeypatch.setenv("HF_ENDPOINT", hub.site.url)
    hub.push("main", write_shards(full(8), "main", 1))
    for step in range(1, 7):
        hub.push(f"step{step}", write_shards(full(10 * step), f"step{step}", 1))
    write_shards(full(4), "my-fine-tune", 1)
    with hub.site, hub.storage:
        follow("docs/remote.md", "Buckets, the Hub and network filesystems")
    folders = [named_bucket.download("averages/bert"), "average", "soup"]
    assert [read_shards(folder)["w"][0, 0] for folder in folders] == [4, 40, 5]
    assert load("average.pt")["w"][0, 0] == 2.5
