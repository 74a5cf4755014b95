"""A bucket as the tests see it, whichever server has it, and what the stand-ins have in common."""

import shutil
import threading
import time
import uuid
from email.utils import formatdate
from pathlib import Path

import pytest

import loopback


def in_services(*names):
    """Runs a test with its `bucket` in each of these, which tests/remote/conftest.py knows."""
    return pytest.mark.parametrize("bucket", names, indirect=True)


each_service = in_services("minio", "aws", "gcs")
each_stand_in = in_services("aws", "gcs")


class Bucket:
    """A subclass has `put`, `get`, `delete`, `keys`, `unfinished_uploads` and an `endpoint`."""

    scheme, name = "s3", "bucket"

    def settings(self, endpoint=None):
        """What points ckavg at the bucket's server, or at a proxy before that."""
        return loopback.environment(endpoint or self.endpoint)

    def url(self, key):
        return f"{self.scheme}://{self.name}/{key}"

    def upload(self, path, key=None):
        """Puts a local file or folder in the bucket, and gives its URL."""
        key = key or str(path)
        for file in [Path(path), *Path(path).rglob("*")]:
            if file.is_file():
                self.put(key + str(file)[len(str(path)) :], file.read_bytes())
        return self.url(key)

    def download(self, key, path="downloaded"):
        """Gives the path of a local copy, which does not exist if there is nothing at the key."""
        shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)
        for found in self.keys(key):
            if found == key or found.startswith(key + "/"):
                file = Path(path + found[len(key) :])
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.get(found))
        return path

    def files(self, folder):
        """The bytes of all that is below `folder`, by relative name."""
        return {key[len(folder) + 1 :]: self.get(key) for key in self.keys(folder + "/")}


class RealBucket(Bucket):
    """A new bucket in a real S3 server, as boto3 sees it."""

    def __init__(self, endpoint):
        self.endpoint, self.name = endpoint, uuid.uuid4().hex
        self.client = loopback.client(endpoint)
        self.client.create_bucket(Bucket=self.name)
        # MinIO lists those of every bucket.
        self.earlier_uploads = []
        self.earlier_uploads = self.unfinished_uploads()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def unfinished_uploads(self):
        try:
            uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        except self.client.exceptions.NoSuchUpload:  # That is how rclone says that it has none.
            return []
        return [u["UploadId"] for u in uploads if u["UploadId"] not in self.earlier_uploads]


class Rejection(Exception):
    """Ends a stand-in's work on a request with this answer."""

    def __init__(self, status, body=b""):
        self.answer = (status, {}, body)


class MemoryBucket(Bucket):
    """The base of the stand-ins. A test may set `intercept(request, serve)` to give the answer.

    An answer is a status, headers and a body, or None to reset the connection. A request has a
    `method`, a `key`, a `query`, an `is_write`, and a `caller` that names its credentials.
    """

    def __init__(self, request_type):
        self.request_type, self.objects, self.requests = request_type, {}, []
        self.clock_ahead = 0
        self.intercept = None
        self.lock = threading.RLock()
        self.server = loopback.Server(self._exchange)
        self.endpoint = self.server.url

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.server.__exit__(*details)

    def now(self):
        return time.time() + self.clock_ahead

    def get(self, key):
        return self.objects[key].data

    def keys(self, prefix=""):
        with self.lock:
            return sorted(key for key in self.objects if key.startswith(prefix))

    def files(self, folder):
        with self.lock:
            return super().files(folder)

    def restore(self, objects):
        """Makes these the bucket's objects, with nothing unfinished and nothing intercepted."""
        self.objects, self.intercept = dict(objects), None

    def _serve(self, request):
        try:
            with self.lock:
                return self._answer(request)
        except Rejection as rejection:
            return rejection.answer

    def _exchange(self, exchange):
        request = self.request_type(exchange)
        self.requests.append(request)
        try:
            serve = self._serve
            answer = self.intercept(request, serve) if self.intercept else serve(request)
        except Rejection as rejection:
            answer = rejection.answer
        if answer is None:
            return exchange.reset()
        status, headers, body = answer
        body = body.encode() if isinstance(body, str) else body
        return exchange.reply(
            status, {"Date": formatdate(self.now(), usegmt=True), **headers}, body
        )
