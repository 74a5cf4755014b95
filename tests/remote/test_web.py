"""https:// against servers of our own, and URLs that MinIO has signed."""

import json
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import ckavg as package
import loopback
from checkpoints import load, save_models
from command import ckavg, codes, refused, run, snapshot
from conformance import MODELS, check, read, write
from hub import reply_with_range

DATE = {"Last-Modified": "Sun, 09 Sep 2001 01:46:40 GMT"}


def files(headers=DATE):
    def answer(exchange):
        file = Path(unquote(exchange.path[1:]))
        if not file.is_file():
            return exchange.reply(404)
        return reply_with_range(exchange, file.read_bytes(), headers)

    return answer


@pytest.fixture
def tls():
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = [Path(sys.prefix, "bin/openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subprocess.run([*openssl, *subject, "-keyout", "key.pem", "-out", "own.pem"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("own.pem", "key.pem")
    return context


TRUSTING = {"CURL_CA_BUNDLE": "own.pem"}


@pytest.mark.parametrize("form", ["torch", "legacy", "safetensors"])
def test_files_over_tls(tls, form):
    paths = write(form)
    Path("é 1").mkdir()
    Path(paths[1]).rename("é 1/in1")
    with loopback.Server(files(), tls) as server:
        urls = [f"{server.url}/{name}" for name in ("in0", "é 1/in1", "in2")]
        result = ckavg(*urls, "-o", "out", env=TRUSTING)
    check(read(form))
    assert not {"same-hash", "unpinned"} & set(codes(result))


def test_tls_is_verified(tls):
    save_models(MODELS[0])
    with loopback.Server(files(), tls) as server, loopback.Server(files()) as plain:
        url = f"{server.url}/0.pt"
        assert "CURL_CA_BUNDLE" in refused(url, "-o", "out", kind="io")
        other_name = url.replace("127.0.0.1", "localhost")
        assert "certificate" in refused(other_name, "-o", "out", kind="io", env=TRUSTING)
        s3 = {**loopback.environment(server.url), **TRUSTING, "AWS_CA_BUNDLE": "key.pem"}
        assert "AWS_CA_BUNDLE" in refused("s3://bucket/0.pt", "-o", "out", kind="io", env=s3)
        assert server.requests == []

        server.answer = lambda exchange: exchange.reply(302, {"Location": f"{plain.url}/0.pt"})
        assert "without TLS" in refused(url, "-o", "out", kind="io", env=TRUSTING)
        assert plain.requests == []


def test_signed_urls_are_never_shown_or_recorded(bucket):
    def signed(key):
        return bucket.client.generate_presigned_url(
            "get_object", {"Bucket": bucket.name, "Key": key}
        )

    paths = save_models(*MODELS)
    for path in paths:
        bucket.upload(path)
    urls = [signed(path) for path in paths]
    ring = ["--save-dir", "ring", "--window", 2, "--epoch", 1, "--offset", 1]
    for status, *command in [
        (0, *urls, "-o", "out.pt"),
        (0, "inspect", urls[0]),
        (0, "ring", urls[0], *ring),
        (1, signed("none.pt"), "-o", "none.pt"),
        (1, urls[0].replace("0.pt", "1.pt"), "-o", "none.pt"),
        (2, "0.pt", f"--output={urls[0]}"),
        (2, "0.pt", "-o", "none.pt", "--last", urls[0]),
    ]:
        for form in ([], ["--json"]):
            done = run(*command, *form)
            assert done.returncode == status, done.stderr
            assert "Signature" not in done.stdout + done.stderr + str(snapshot("."))
    check(load("out.pt")["model"])
    check(package.average_checkpoints(urls)["model"])


def test_urls_that_differ_only_in_their_query_are_different_files():
    save_models(*MODELS)

    def answer(exchange):
        reply_with_range(exchange, Path(f"{exchange.path[-1]}.pt").read_bytes(), DATE)

    with loopback.Server(answer) as server:
        result = ckavg(*(f"{server.url}/download?id={i}" for i in range(3)), "-o", "out.pt")
    check(load("out.pt")["model"])
    assert "same-file" not in codes(result)


def test_a_password_goes_to_its_own_server_alone():
    save_models(MODELS[0])
    with loopback.Server(files()) as other, loopback.Server(files()) as own:
        own.answer = lambda exchange: exchange.reply(302, {"Location": other.url + exchange.path})
        done = run(own.url.replace("//", "//me:hunter2@") + "/0.pt", "-o", "out.pt", "--json")
    assert done.returncode == 0 and "hunter2" not in done.stdout + done.stderr
    assert {"Authorization" in headers for _, _, headers in own.requests} == {True}
    assert {"Authorization" in headers for _, _, headers in other.requests} == {False}


@pytest.mark.parametrize("header", ["Last-Modified", "ETag"])
def test_a_file_that_changes_is_refused(header):
    save_models(MODELS[0])

    def answer(exchange):
        value = (
            DATE["Last-Modified"] if len(server.requests) < 4 else "Mon, 10 Sep 2001 00:00:00 GMT"
        )
        files({header: f'W/"{value}"' if header == "ETag" else value})(exchange)

    with loopback.Server(answer) as server:
        assert "changed while" in refused(f"{server.url}/0.pt", "-o", "out", kind="io")


def test_what_a_server_lacks_is_named():
    save_models(MODELS[0])
    Path("large").write_bytes(bytes(3_000_000))
    with loopback.Server(files({})) as server:
        assert codes(ckavg(f"{server.url}/0.pt", "-o", "out.pt")) == ["unpinned"]
        error = json.loads(run(f"{server.url}/run/", "-o", "out", "--json").stdout)["error"]
        assert error["cause"] == "missing" and "one file" in error["message"]

        server.answer = lambda exchange: exchange.reply(200, {}, Path("large").read_bytes())
        assert "whole files" in refused(f"{server.url}/large", "-o", "out", kind="unsupported")
        server.answer = lambda exchange: exchange.reply(302, {"Location": "/again"})
        assert "again and again" in refused(f"{server.url}/0.pt", "-o", "out", kind="io")
