import os
from contextlib import ExitStack

import pytest

import loopback
from buckets import RealBucket
from gcs_stand_in import GcsStandIn
from s3_stand_in import R2, StandIn

STAND_INS = {"aws": StandIn, "r2": lambda: StandIn(R2), "gcs": GcsStandIn}


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with loopback.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def open_bucket(request, monkeypatch):
    """Opens a new bucket in a stand-in or in a fixture's server, and points ckavg at it."""
    with ExitStack() as servers:

        def open_in(service):
            if service in STAND_INS:
                bucket = servers.enter_context(STAND_INS[service]())
            else:
                bucket = RealBucket(request.getfixturevalue(service))
            for name, value in bucket.settings().items():
                monkeypatch.setenv(name, value)
            return bucket

        yield open_in


@pytest.fixture
def bucket(request, open_bucket):
    """In MinIO, unless the test has a mark from `in_services`."""
    return open_bucket(getattr(request, "param", "minio"))


@pytest.fixture
def proxy(bucket, monkeypatch):
    """ckavg now reaches the bucket through this. A test may set its `answer`."""
    with loopback.proxy(bucket.endpoint) as server:
        for name, value in bucket.settings(server.url).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def s3(open_bucket):
    """A stand-in that behaves as AWS does, until a test gives it other `habits`."""
    return open_bucket("aws")


@pytest.fixture
def gcs(open_bucket):
    return open_bucket("gcs")


@pytest.fixture(autouse=True)
def nothing_of_the_users(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf-home")))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
