"""What only S3 has, against a real MinIO: its errors, policies, keys and addresses."""

import json
import os
from pathlib import Path

import pytest

from checkpoints import load, save, save_models, training_state
from command import ckavg, refused, run
from conformance import MODELS, check
from formats import write_shards


def error_of(*args, **env):
    done = run(*args, "--json", env=env)
    assert done.returncode == 1 and not Path("out").exists(), done.stderr
    return json.loads(done.stdout)["error"]


NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.mark.parametrize("selection", [[], ["--last", "1"]])
def test_errors_tell_missing_from_denied_and_say_what_to_set(bucket, selection):
    url = bucket.upload(save("run/1.pt", training_state(1)))
    for given, env, cause, said in [
        (bucket.url("none"), {}, "missing", "no such object"),
        ("s3://no-such-bucket/run", {}, "missing", "no such bucket"),
        ("s3://no-such-bucket", {}, "missing", "no such bucket"),
        (url, {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "denied", "AWS_SECRET_ACCESS_KEY"),
        (url, {"AWS_ACCESS_KEY_ID": "nobody"}, "denied", "InvalidAccessKeyId"),
        (url, {"AWS_SESSION_TOKEN": "hunter2"}, "denied", "AWS_SESSION_TOKEN"),
        (url, NO_KEYS, "denied", "AWS_PROFILE"),
        (url, {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "transient", "127.0.0.1:9"),
    ]:
        error = error_of(given, *selection, "-o", "out", **env)
        assert (error["cause"], said in error["message"]) == (cause, True), error
        assert "hunter2" not in error["message"]
    assert error_of("run/1.pt", "-o", "s3://no-such-bucket/out", "--dry-run")["cause"] == "missing"
    refused("run/1.pt", "-o", "s3://a@b/out", kind="usage")


def test_a_public_file_needs_no_keys_and_no_listing(bucket):
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    statement["Resource"] = f"arn:aws:s3:::{bucket.name}/run/*.pt"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    urls = [bucket.upload(path, f"run/{path}") for path in save_models(*MODELS)]
    ckavg(*urls, "-o", "out.pt", env=NO_KEYS)
    check(load("out.pt")["model"])
    ckavg(*urls, "-o", "out.pt", env={"AWS_ACCESS_KEY_ID": "wrong", "AWS_NO_SIGN_REQUEST": "YES"})
    assert error_of("0.pt", "-o", bucket.url("run/new.pt"), **NO_KEYS)["cause"] == "denied"


@pytest.mark.parametrize("source", ["file", "windows", "process", "sign-on"])
def test_keys_and_the_endpoint_from_a_profile(bucket, source, monkeypatch):
    url = bucket.upload(save("in.pt", training_state(1)))
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    printed = json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret})
    Path("aws").write_text(f"#!/bin/sh\necho '{printed}'\n")
    Path("aws").chmod(0o755)
    setting = {"process": f"credential_process = {Path.cwd()}/aws", "sign-on": "sso_session = own"}
    ends = "\r\n" if source == "windows" else "\n"
    config = f"[profile lab]\nendpoint_url = {bucket.endpoint}\n{setting.get(source, '')}\n"
    Path("config").write_text(config, newline=ends)
    keys = f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    Path("credentials").write_text("" if source in setting else keys, newline=ends)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    env = {
        "AWS_PROFILE": "lab",
        "AWS_CONFIG_FILE": "config",
        "AWS_SHARED_CREDENTIALS_FILE": "credentials",
        "PATH": f"{Path.cwd()}:/bin" if source == "sign-on" else "/bin",
        # If the profile's endpoint were missed, the request must still stay on this machine.
        "https_proxy": "http://127.0.0.1:9",
    }
    ckavg(url, "-o", "out.pt", env=env)


def test_a_bucket_in_the_name_of_the_host(bucket, proxy):
    url = bucket.upload(write_shards(MODELS[0], "in"))
    endpoint = proxy.url.replace("127.0.0.1", "s3.localhost")
    env = {"AWS_ENDPOINT_URL": endpoint, "CKAVG_S3_ADDRESSING": "virtual"}
    ckavg(url, "-o", bucket.url("out"), env=env)
    assert {headers["Host"].split(".")[0] for _, _, headers in proxy.requests} == {bucket.name}
