"""What only gs:// has: Google's own client and credentials, pieces, and CRC32C."""

import json
import os
import subprocess
import time
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from safetensors.torch import load, load_file, save

import loopback
import servers
from buckets import Bucket
from command import CKAVG, ckavg, codes, refused, run, snapshot
from conformance import check, read, write
from contract import check_contract, check_copying, check_replacing, check_ring
from pytrees import write_orbax
from replacing import at_request

URL = "gs://bucket/in.safetensors"


def put_model(gcs, size=4000):
    model = {"w": torch.arange(float(size))}
    gcs.put("in.safetensors", save(model))
    return model["w"]


def error_of(*args, **env):
    return json.loads(run(*args, "--json", env=env).stdout)["error"]


class Emulated(Bucket):
    """A bucket in gcp-storage-emulator, as Google's client sees it."""

    scheme = "gs"

    def __init__(self):
        self.bucket = storage.Client("test", AnonymousCredentials()).create_bucket(self.name)

    def put(self, key, data):
        self.bucket.blob(key).upload_from_string(data, checksum="crc32c")

    def get(self, key):
        return self.bucket.blob(key).download_as_bytes(checksum="crc32c")

    def keys(self, prefix=""):
        return [blob.name for blob in self.bucket.list_blobs(prefix=prefix)]

    def unfinished_uploads(self):
        return [key for key in self.keys() if "ckavg-piece" in key]


@pytest.mark.heavy
def test_googles_client_and_ckavg_read_what_the_other_wrote(tmp_path_factory, monkeypatch):
    with servers.gcs_emulator(tmp_path_factory.mktemp("emulator")) as endpoint:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        bucket = Emulated()
        for form in ("torch", "shards", "distributed"):
            Path(form).mkdir()
            os.chdir(form)
            paths = write(form)
            urls = [bucket.upload(path, f"é {form}+/{path}") for path in paths]
            local = ckavg(*paths, "-o", "out")
            assert codes(ckavg(*urls, "-o", bucket.url(f"{form}/out"))) == codes(local)
            assert snapshot(bucket.download(f"{form}/out")) == snapshot("out")
            check(read(form, "downloaded"))
            os.chdir("..")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint.removeprefix("http://") + "/")
        check_contract(bucket)
        check_ring(bucket)
        check_replacing(bucket)
        check_copying(bucket)


@pytest.fixture
def oauth(gcs):
    """Google's server of tokens. A test sets its `verify`, which gets the form."""

    def answer(exchange):
        assert exchange.headers["Content-Type"] == "application/x-www-form-urlencoded"
        if server.verify(dict(parse_qsl(exchange.body.decode()))):
            return exchange.reply(200, {}, gcs.new_token())
        refusal = {"error": "invalid_grant", "error_description": "hunter2"}
        return exchange.reply(400, {}, json.dumps(refusal).encode())

    put_model(gcs)
    with loopback.Server(answer) as server:
        yield server
    assert gcs.metadata_server.requests == []


def test_google_auth_verifies_a_service_accounts_assertion(oauth, monkeypatch):
    key, claims = rsa.generate_private_key(65537, 2048), {}
    pem = serialization.Encoding.PEM
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    def verify(form):
        audience = "https://oauth2.googleapis.com/token"
        claims.update(jwt.decode(form["assertion"], {"id": public}, audience=audience))
        return form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"

    oauth.verify = verify
    account = {"type": "service_account", "client_email": "ci@test.example", "token_uri": oauth.url}
    account |= {"private_key_id": "id", "private_key": private.decode()}
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "key.json")
    assert "GOOGLE_APPLICATION_CREDENTIALS" in refused(URL, "-o", "out", kind="usage")
    Path("key.json").write_text(json.dumps(account), "utf-16")
    assert "UTF-8" in refused(URL, "-o", "out", kind="usage")
    Path("key.json").write_text(json.dumps({**account, "private_key": "hunter2"}))
    assert "no RSA key" in refused(URL, "-o", "out", kind="usage")

    Path("key.json").write_text(json.dumps(account, indent=2), "utf-8-sig", newline="\r\n")
    ckavg(URL, "-o", "gs://bucket/out")
    assert claims["iss"] == "ci@test.example" and claims["exp"] - claims["iat"] == 3600
    assert claims["scope"].endswith("devstorage.read_write") and len(oauth.requests) == 1


def test_a_user_who_has_logged_in_with_gcloud(gcs, oauth, monkeypatch):
    form = {"client_id": "id", "client_secret": "a&b=c", "refresh_token": "1//hunter2"}
    oauth.verify = lambda given: given == {**form, "grant_type": "refresh_token"}
    user = {"type": "authorized_user", "quota_project_id": "lab", "token_uri": oauth.url, **form}
    file = Path(".config/gcloud/application_default_credentials.json")
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(user))
    monkeypatch.delenv("CLOUDSDK_CONFIG")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    ckavg(URL, "-o", "out")
    assert {request.headers["x-goog-user-project"] for request in gcs.requests} == {"lab"}

    file.write_text(json.dumps({**user, "refresh_token": "revoked"}))
    error = error_of(URL, "-o", "out")
    assert error["cause"] == "denied" and "hunter2" not in error["message"]
    assert "invalid_grant" in error["message"] and "gcloud auth" in error["message"]


def test_other_kinds_of_credentials_go_to_gcloud(gcs, oauth):
    Path("key.json").write_text('{"type": "external_account"}')
    env = {"GOOGLE_APPLICATION_CREDENTIALS": "key.json", "PATH": str(Path.cwd())}
    assert "need gcloud" in refused(URL, "-o", "out", kind="io", env=env)
    gcs.new_token("from-gcloud")
    Path("gcloud").write_text("#!/bin/sh\necho from-gcloud\n")
    Path("gcloud").chmod(0o755)
    ckavg(URL, "-o", "out", env=env)


def test_an_emulator_gets_no_credentials(gcs, oauth):
    gcs.is_public = True
    ckavg(URL, "-o", "out", env={"STORAGE_EMULATOR_HOST": gcs.endpoint})
    assert {request.caller for request in gcs.requests} == {""}


def test_the_metadata_server_is_never_asked_through_a_proxy(gcs):
    put_model(gcs)
    env = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "localhost"}
    env["CKAVG_GCS_ENDPOINT"] = gcs.endpoint.replace("127.0.0.1", "localhost")
    ckavg(URL, "-o", "out", env=env)
    assert len(gcs.metadata_server.requests) == 1


def test_a_token_is_renewed_before_it_expires_and_once_when_it_is_rejected(gcs):
    put_model(gcs)
    at_request(gcs, 2, lambda request, serve: gcs.tokens.clear() or serve(request))
    ckavg(URL, "-o", "out")
    assert len(gcs.metadata_server.requests) == 2

    gcs.token_life = 2
    at_request(gcs, 1, lambda request, serve: time.sleep(2) or serve(request))
    gcs.requests.clear()
    ckavg(URL, "-o", "out")
    assert gcs.requests[0].caller != gcs.requests[1].caller

    gcs.token_life, gcs.intercept = 3600, lambda request, serve: (401, {}, b"")
    gcs.requests.clear()
    assert "rejects the token" in refused(URL, "-o", "out", kind="io") and len(gcs.requests) < 9


@pytest.mark.parametrize("selection", [[], ["--last", "1"]])
def test_errors_tell_missing_from_denied_and_say_what_to_set(gcs, selection):
    put_model(gcs)
    anonymous = {"GCE_METADATA_HOST": "127.0.0.1:9"}
    down = {"CKAVG_GCS_ENDPOINT": "http://127.0.0.1:9", "CKAVG_ATTEMPTS": "1"}
    for url, env, cause, said in [
        ("gs://bucket/none", {}, "missing", "no such object"),
        ("gs://other/run", {}, "missing", "no such bucket"),
        ("GS://other", {}, "missing", "no such bucket"),
        (URL, anonymous, "denied", "gcloud auth application-default login"),
        (URL, down, "transient", "127.0.0.1:9"),
    ]:
        error = error_of(url, *selection, "-o", "out", **env)
        assert (error["cause"], said in error["message"]) == (cause, True), error
    assert error_of(URL, "-o", "gs://other/out", "--dry-run")["cause"] == "missing"
    assert "UTF-8" in refused(URL, "-o", "gs://bucket/\udcff", kind="usage")
    gcs.is_public = True
    ckavg(URL, "-o", "out", env=anonymous)
    assert error_of(URL, "-o", "gs://bucket/out", **anonymous)["cause"] == "denied"


def test_the_requester_pays(gcs):
    put_model(gcs, 2_200_000)
    gcs.requester_pays = True
    assert "CKAVG_GCS_USER_PROJECT" in refused(URL, "-o", "gs://bucket/out", kind="io")
    ckavg(URL, "-o", "gs://bucket/out", env={"CKAVG_GCS_USER_PROJECT": "lab"})


def test_an_object_that_is_stored_with_gzip_is_refused(gcs):
    gcs.put("in.safetensors", b"...", {"contentEncoding": "gzip"})
    assert "'gzip'" in refused(URL, "-o", "out", kind="io")


@pytest.mark.heavy
def test_one_write_a_second_short_pages_and_slow_copies(gcs):
    gcs.limits_writes, gcs.page_size, gcs.bytes_of_a_rewrite = True, 1, 3 << 20
    models = [{"a": torch.full((2_200_000,), value), "b": torch.ones(1)} for value in (1.0, 2.0)]
    paths = write("shards", models)
    for path in paths:
        ckavg(gcs.upload(path), "-o", gcs.url("out"))
    ckavg(paths[1], "-o", "out")
    assert snapshot(gcs.download("out")) == snapshot("out") and not gcs.keys(".")
    assert any("rewriteToken" in request.query for request in gcs.requests)


@pytest.mark.heavy
def test_more_pieces_than_one_compose_takes(gcs):
    weights = put_model(gcs, 34 << 21)
    ckavg(URL, "-o", gcs.url("out"))
    assert load(gcs.get("out"))["w"].equal(weights) and gcs.keys() == ["in.safetensors", "out"]
    assert sum(request.verb == "compose" for request in gcs.requests) == 3


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def test_damage_to_any_download_is_noticed(gcs):
    """This format has no checksums of its own."""
    put_model(gcs, 2_200_000)

    def damage(request, serve):
        status, headers, body = serve(request)
        return status, headers, flipped(body)

    ckavg(URL, "-o", "sound")
    downloads = sum("alt" in request.query for request in gcs.requests)
    for number in range(1, downloads + 1):
        came = at_request(gcs, number, damage, lambda request: "alt" in request.query)
        done = run(URL, "-o", f"out{number}")
        assert came.is_set()
        assert "CRC32C" in done.stderr or snapshot(f"out{number}") == snapshot("sound"), number
    assert downloads > 2 and not Path(f"out{downloads}").exists()


@pytest.mark.parametrize("size", [1000, 2_200_000])
def test_bytes_that_are_damaged_on_the_way_up_are_sent_again(gcs, size):
    weights = put_model(gcs, size)

    def damage(request, serve):
        request.body = flipped(request.body)
        return serve(request)

    came = at_request(gcs, 1, damage, lambda request: request.is_write)
    ckavg(URL, "-o", gcs.url("out"))
    assert came.is_set() and load(gcs.get("out"))["w"].equal(weights)


@pytest.mark.parametrize("harm", ["delete", "change"])
def test_a_piece_that_is_harmed_before_the_compose_leaves_the_old_output(gcs, harm):
    put_model(gcs, 2_200_000)
    gcs.put("out", b"old")

    def spoil(request, serve):
        piece = gcs.unfinished_uploads()[0]
        gcs.delete(piece) if harm == "delete" else gcs.put(piece, b"other")
        return serve(request)

    at_request(gcs, 1, spoil, lambda request: request.verb == "compose")
    message = refused(URL, "-o", gcs.url("out"), kind="io", env={"CKAVG_ATTEMPTS": "2"})
    assert ("deleted" if harm == "delete" else "CRC32C") in message
    assert gcs.get("out") == b"old" and gcs.unfinished_uploads() == []


def test_only_abandoned_pieces_are_deleted(gcs):
    put_model(gcs, 2_200_000)

    def run_another(request, serve):
        gcs.intercept = None
        ckavg(URL, "-o", gcs.url("another"))
        left.extend(gcs.unfinished_uploads())
        writer.kill()

    left, elsewhere = [], ".ckavg-pieces-v1/0badf00d-1-2-3/{}.ckavg-piece"
    at_request(gcs, 1, run_another, lambda request: request.verb == "compose")
    with subprocess.Popen([CKAVG, URL, "-o", gcs.url("out")]) as writer:
        pass
    assert len(left) == 2 and gcs.unfinished_uploads() == left
    gcs.put(elsewhere.format("new"), b"")
    gcs.clock_ahead = -90_000
    gcs.put(elsewhere.format("old"), b"")
    ckavg(URL, "-o", gcs.url("out"))
    assert gcs.unfinished_uploads() == [elsewhere.format("new")]


def test_an_input_that_is_replaced_by_one_of_its_size_is_never_mixed(gcs):
    put_model(gcs, 100_000)
    other = {"w": torch.zeros(100_000)}

    def replace(request, serve):
        gcs.put("in.safetensors", save(other))
        return serve(request)

    at_request(gcs, 1, replace, lambda request: "alt" in request.query)
    ckavg(URL, "-o", "out")
    assert load_file("out")["w"].equal(other["w"])
    at_request(
        gcs, 1, replace, lambda each: not (each.headers["Range"] or "bytes=0").startswith("bytes=0")
    )
    assert "changed while" in refused(URL, "-o", "out", kind="io")


@pytest.mark.parametrize("unfinished", [10, 40])
def test_an_orbax_step_without_its_commit_file_is_passed_over(gcs, unfinished):
    """On Google's storage Orbax writes each step under its final name, and then commits it."""
    for step in 10, 20, 30, 40:
        write_orbax({"params": {"w": torch.full((4, 4), float(step))}}, f"run/{step}")
    Path(f"run/{unfinished}/commit_success.txt").unlink()
    result = ckavg(gcs.upload("run"), "--last", 3, "-o", "out.safetensors", "--strict")
    steps = [step for step in (40, 30, 20, 10) if step != unfinished]
    assert [item["step"] for item in result["inputs"]] == steps
    (mean,) = load_file("out.safetensors").values()
    assert mean.unique().tolist() == [sum(steps) / 3]
