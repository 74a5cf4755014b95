"""How the services that speak S3's protocol differ, each as a habit of the stand-in."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

import loopback
from command import CKAVG, ckavg, codes, refused, run, wait_until
from contract import check_copying, check_replacing
from hub import reply_with_range
from s3_stand_in import AWS, CEPH, GCS, R2, RCLONE, Habits, Refusal, xml


def put_model(s3, key="in.safetensors", size=4000, value=1.0, **options):
    s3.put(key, save({"w": torch.full((size,), value)}), **options)
    return s3.url(key)


def error_of(*args, **env):
    return json.loads(run(*args, "--json", env=env).stdout)["error"]


HABITS = {"aws": AWS, "r2": R2, "ceph": CEPH, "google": GCS, "rclone": RCLONE}
HABITS["no checksums"] = Habits(has_checksums=False)


@pytest.mark.parametrize("service", HABITS)
def test_outputs_are_replaced_and_only_a_lack_of_conditions_is_warned_of(s3, service):
    s3.habits = HABITS[service]
    check_replacing(s3)
    result = ckavg(s3.url("folder"), "-o", s3.url("copy"))
    assert codes(result) == ([] if "put" in s3.habits.conditional else ["unguarded"])
    assert all("gs://" in warning for warning in result["warnings"])


def random_habits(seed):
    chance = random.Random(seed)
    switches = {
        name: chance.random() < 0.5 for name, usual in vars(AWS).items() if type(usual) is bool
    }
    return Habits(
        conditional=tuple(operation for operation in AWS.conditional if chance.random() < 0.6),
        status_of_a_range=chance.choice([200, 206]),
        status_of_not_implemented=chance.choice([400, 501]),
        **switches,
    )


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(int(os.environ.get("CKAVG_HISTORIES", 500)) // 25))
def test_a_server_with_any_mix_of_habits(s3, seed):
    s3.habits = random_habits(seed)
    print(s3.habits)
    check_replacing(s3)
    check_copying(s3)


def test_r2_still_gets_a_checksum_with_each_part(s3):
    s3.habits = R2
    ckavg(put_model(s3, size=4_400_000), "-o", s3.url("out.safetensors"))
    parts = [each for each in s3.requests if "partNumber" in each.query]
    assert len(parts) == 3 and all(each.headers["x-amz-checksum-crc32"] for each in parts)


def test_a_bare_etag_is_sent_only_if_the_quoted_one_should_have_matched(s3):
    """A server might ignore a bare one as malformed."""
    url = put_model(s3)
    ckavg(url, "-o", s3.url("out.safetensors"))

    def overtake(request, serve):
        if request.method == "PUT":
            s3.put("out.safetensors", b"theirs")
        return serve(request)

    s3.intercept = overtake
    refused(url, "-o", s3.url("out.safetensors"), kind="io")
    conditions = [each.headers["If-Match"] for each in s3.requests if each.is_write]
    assert all(text.startswith('"') for text in conditions if text) and any(conditions)


@pytest.mark.parametrize("encoding", ["aws-chunked", "AWS-Chunked, identity", "gzip,aws-chunked"])
def test_only_a_real_content_encoding_is_refused(s3, encoding):
    url = put_model(s3, headers={"Content-Encoding": encoding})
    if "gzip" in encoding:
        assert "Content-Encoding" in refused(url, "-o", "out", kind="io")
    else:
        ckavg(url, "-o", "out")
        assert load_file("out")["w"].eq(1).all()


def test_keys_that_expire_at_any_request_are_named_and_never_mean_absence(s3):
    put_model(s3, "in/model.safetensors")
    s3.put("in/config.json", b"{}")
    ckavg(s3.url("in"), "-o", "expected")
    for count in range(len(s3.requests)):
        s3.requests.clear()

        def expire(request, serve, count=count):
            if request not in s3.requests[:count]:
                raise Refusal(400, "ExpiredToken")
            return serve(request)

        s3.intercept = expire
        error = error_of(s3.url("in"), "-o", "out")
        assert error["cause"] == "denied" and "ExpiredToken" in error["message"], count


def test_a_read_that_is_sent_on_to_a_cdn_goes_there_without_the_keys(s3):
    url = put_model(s3)

    def serve_blob(exchange):
        stored = s3.objects[exchange.path[1:]]
        reply_with_range(exchange, stored.data, {"ETag": f'"{stored.etag}"'})

    with loopback.Server(serve_blob) as cdn:
        s3.intercept = lambda request, serve: (
            (302, {"Location": f"{cdn.url}/{request.key}"}, b"")
            if request.method == "GET" and request.key
            else serve(request)
        )
        ckavg(url, "-o", "out", env={"AWS_SESSION_TOKEN": "hunter2"})
    assert load_file("out")["w"].eq(1).all() and len(cdn.requests) > 1
    assert not any(word in str(cdn.requests) for word in ("hunter2", "Authorization", "x-amz"))


def test_head_bucket_gives_the_region_that_no_error_names(s3):
    url = put_model(s3)

    def in_stockholm(request, serve):
        if "/eu-north-1/" in request.headers["Authorization"]:
            return serve(request)
        if request.method == "HEAD" and not request.key:
            return 403, {"x-amz-bucket-region": "eu-north-1"}, b""
        return 301, {}, b""

    s3.intercept = in_stockholm
    ckavg(url, "-o", "out")
    assert load_file("out")["w"].eq(1).all()


@pytest.mark.parametrize("size", [4, 2_200_000])
def test_a_bucket_that_demands_a_payer_and_encryption(s3, size):
    put_model(s3, "in/model.safetensors", size)

    def demand(request, serve):
        headers = request.headers
        creates = request.method in ("PUT", "POST") and "uploadId" not in request.query
        stated = [headers[f"x-amz-server-side-encryption{end}"] for end in ("", "-aws-kms-key-id")]
        if stated[0] and not creates:
            raise Refusal(400, "InvalidArgument")
        if headers["x-amz-request-payer"] != "requester" or creates != (stated == ["aws:kms", "k"]):
            raise Refusal(403, "AccessDenied")
        return serve(request)

    s3.intercept = demand
    command, settings = [s3.url("in"), "-o", s3.url("out")], {}
    demanded = {"AWS_REQUEST_PAYER": "requester", "AWS_SERVER_SIDE_ENCRYPTION": "aws:kms"}
    for name, value in demanded.items():
        assert name in error_of(*command, **settings)["message"]
        settings[name] = value
    for _ in range(2):  # The second replaces the first, and so has the server copy.
        ckavg(*command, env={**settings, "AWS_SSE_KMS_KEY_ID": "k"})
    assert load(s3.get("out/model.safetensors"))["w"].eq(1).all()


def test_a_kms_key_that_is_denied_is_named(s3):
    url = put_model(s3)

    def deny(request, serve):
        if request.method == "GET" and request.key:
            raise Refusal(403, "AccessDenied", "User is not authorized to perform: kms:Decrypt")
        return serve(request)

    s3.intercept = deny
    assert "KMS" in refused(url, "-o", "out", kind="io")


def test_a_large_file_goes_in_a_thousand_parts_if_the_buffer_allows(s3):
    size = 12_000_000_000
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    with open("sparse.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + size)

    def size_of_a_part(buffer):
        s3.requests.clear()
        s3.intercept = lambda each, serve: (400, {}, b"") if each.body else serve(each)
        run("sparse.safetensors", "--buffer", buffer, "-o", s3.url("out.safetensors"))
        return max(len(each.body) for each in s3.requests)

    assert size / 1000 < size_of_a_part("256MiB") < size / 999
    assert size_of_a_part("16MiB") == 8 << 20
    Path("sparse.safetensors").unlink()


@pytest.mark.parametrize("url", ["S3://bucket/out.pt", "s3:/bucket/out.pt", "S3:/bucket/out.pt"])
def test_a_scheme_in_capitals_is_the_same_scheme(s3, url):
    put_model(s3)
    ckavg("S3://bucket/in.safetensors", "--format", "torch", "-o", url)
    assert s3.keys("out") == ["out.pt"] and list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("az://container/out", "azcopy"),
        ("AZ:/container/out", "azcopy"),
        ("abfss://container@account.dfs.core.windows.net/out", "abfss://"),
        ("ABFS://container/out", "blobfuse2"),
        ("s3a://bucket/out", "Write it as s3://"),
        ("git+ssh://host/out", "git+ssh://"),
        ("HF://buckets/org/name/out", "hf://buckets"),
    ],
)
def test_other_schemes_are_refused_by_name(s3, url, said):
    assert said in refused(url, "-o", "out", kind="unsupported")
    assert run(put_model(s3), "-o", url).returncode != 0 and list(Path().iterdir()) == []


class Sync:
    """A Trainer's run, of which the second checkpoint's optimizer has yet to arrive."""

    def __init__(self, s3):
        self.s3 = s3
        torch.save({"state": {0: {"exp_avg": torch.ones(4)}}, "param_groups": []}, "optimizer.pt")
        for step in (10, 20):
            put_model(s3, f"run/checkpoint-{step}/model.safetensors", 4, float(step))
            s3.put(f"run/checkpoint-{step}/trainer_state.json", b'{"global_step": %d}' % step)
        s3.upload("optimizer.pt", "run/checkpoint-10/optimizer.pt")
        self.command = ["watch", s3.url("run"), "--save-dir", "out", "--window", "2"]
        self.command += ["--poll", "0.05"]

    def polls(self):
        return sum(
            each.query.get("prefix") == "run/" and "delimiter" in each.query
            for each in self.s3.requests
        )

    def finish(self):
        self.s3.upload("optimizer.pt", "run/checkpoint-20/optimizer.pt")


def test_watch_waits_for_as_long_as_the_server_tells_of_an_upload(s3):
    sync, client = Sync(s3), loopback.client(s3.endpoint)
    for step in (10, 20):  # The first was given up, and then done again.
        client.create_multipart_upload(Bucket=s3.name, Key=f"run/checkpoint-{step}/optimizer.pt")
    with subprocess.Popen([CKAVG, *sync.command]) as watcher:
        try:
            wait_until(lambda: sync.polls() > 20)
            assert [path.name for path in Path("out").glob("av*")] == ["averaged_checkpoint0_10"]
            sync.finish()
            wait_until(Path("out/averaged_checkpoint0_20/optimizer.pt").exists)
        finally:
            watcher.kill()


@pytest.mark.parametrize("arrives", [True, False])
def test_watch_waits_a_while_for_a_file_that_the_checkpoint_before_has(s3, arrives):
    sync = Sync(s3)

    def tell_nothing(request, serve):
        if arrives and sync.polls() == 4 and not s3.keys("run/checkpoint-20/opt"):
            sync.finish()
        return (403, {}, xml("Error", {})) if "uploads" in request.query else serve(request)

    s3.intercept = tell_nothing
    newest = ckavg(*sync.command, "--idle-exit", 0)["averages"][-1]
    assert Path(newest["output"], "optimizer.pt").exists() == arrives
    assert codes(newest) == ([] if arrives else ["files-lacking"])
