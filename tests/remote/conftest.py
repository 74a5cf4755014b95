import os
import shutil
import uuid
from pathlib import Path

import pytest

import loopback
from s3_stand_in import StandIn


class Bucket:
    """A new bucket in MinIO, as boto3 sees it."""

    def __init__(self, endpoint):
        self.endpoint, self.name = endpoint, uuid.uuid4().hex
        self.client = loopback.client(endpoint)
        self.client.create_bucket(Bucket=self.name)
        # MinIO lists those of every bucket.
        self.earlier_uploads = []
        self.earlier_uploads = self.unfinished_uploads()

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, path, key=None):
        key = key or str(path)
        for file in [Path(path), *Path(path).rglob("*")]:
            if file.is_file():
                self.put(key + str(file)[len(str(path)) :], file.read_bytes())
        return self.url(key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def download(self, key, path="downloaded"):
        """Gives the path of a local copy, which does not exist if there is nothing at the key."""
        shutil.rmtree(path) if os.path.isdir(path) else Path(path).unlink(missing_ok=True)
        for found in self.keys(key):
            if found == key or found.startswith(key + "/"):
                file = Path(path + found[len(key) :])
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.client.get_object(Bucket=self.name, Key=found)["Body"].read())
        return path

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [u["UploadId"] for u in uploads if u["UploadId"] not in self.earlier_uploads]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with loopback.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(minio, monkeypatch):
    for name, value in loopback.environment(minio).items():
        monkeypatch.setenv(name, value)
    return Bucket(minio)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """ckavg now reaches the bucket through this. A test may set its `answer`."""
    with loopback.proxy(bucket.endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def s3(monkeypatch):
    """A stand-in that behaves as AWS does, until a test gives it other `habits`."""
    with StandIn() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(autouse=True)
def nothing_of_the_users(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf-home")))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
