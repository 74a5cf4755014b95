"""Which keys ckavg signs with, and where it sends its requests. botocore says what is right."""

import json
import os
import random
import re
import sys
import time
from pathlib import Path
from urllib.parse import parse_qsl

import boto3
import pytest
import torch
from botocore.exceptions import BotoCoreError
from safetensors.torch import save

import loopback
from command import ckavg, refused, run
from s3_stand_in import Refusal, StandIn, iso_time, xml

URL = "s3://bucket/in.safetensors"


@pytest.fixture(autouse=True)
def no_keys(s3, monkeypatch):
    def let_anyone_in(request, serve):
        s3.secrets[request.caller] = loopback.SECRET
        return serve(request)

    s3.put("in.safetensors", save({"w": torch.ones(4000)}))
    s3.intercept = let_anyone_in
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    monkeypatch.setenv("PATH", str(Path.cwd()))  # With no aws command.


def answer_as_sts(exchange):
    """The role's key is named for the role, and for whoever has assumed it."""
    asked = dict(parse_qsl(exchange.body.decode()))
    caller = asked.get("WebIdentityToken")
    caller = caller or re.search("=([^/]*)/.*/sts/", exchange.headers["Authorization"])[1]
    key = ".".join([asked["RoleArn"].split("/")[1], caller, asked.get("ExternalId", "")])
    keys = {"AccessKeyId": key, "SecretAccessKey": loopback.SECRET, "SessionToken": "token"}
    keys["Expiration"] = iso_time(time.time() + 3600)
    result = xml(f"{asked['Action']}Result", {}, xml("Credentials", keys))
    exchange.reply(200, {}, xml(f"{asked['Action']}Response", {}, result).encode())


@pytest.fixture
def identities(monkeypatch):
    """STS, and the server of a container's role."""
    keys = {"AccessKeyId": "container", "SecretAccessKey": loopback.SECRET, "Token": "token"}
    text = json.dumps({**keys, "Expiration": "2099-01-01T00:00:00Z"}).encode()
    with (
        loopback.Server(answer_as_sts) as sts,
        loopback.Server(lambda exchange: exchange.reply(200, {}, text)) as container,
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{container.url}/keys")
        yield


def draw_setup(chance):
    """Writes both files, and gives the environment."""
    Path("token").write_text("token")
    role = "arn:aws:iam::123456789012:role/"

    def keys(name):
        return {"aws_access_key_id": name, "aws_secret_access_key": loopback.SECRET}

    def process(name):
        printed = {"Version": 1, "AccessKeyId": name, "SecretAccessKey": loopback.SECRET}
        return {"credential_process": f"/bin/echo '{json.dumps(printed)}'"}

    def section(heading, settings):
        spell, equals = chance.choice([str.lower, str.upper]), chance.choice(["=", " = ", ": "])
        lines = [f"{spell(name)}{equals}{value}" for name, value in settings.items()]
        return "\n".join([f"[{heading}]", chance.choice(["", "# note", "; note"]), *lines, ""])

    config = credentials = ""
    names = ["default", "lab", "my team"]
    for name in chance.sample(names, chance.choice([1, 2, 3, 3])):
        sources = [
            keys(f"config-{name[:2]}"),
            process(f"process-{name[:2]}"),
            {"role_arn": role + name[:2], "source_profile": chance.choice(names)},
            {"role_arn": role + name[:2], "credential_source": "EcsContainer", "external_id": "id"},
            {"role_arn": role + name[:2], "web_identity_token_file": "token"},
            {"credential_process": "/bin/false"},
        ]
        settings = chance.choices(sources, [3, 3, 3, 1, 1, 1])[0] | chance.choice(
            [{}, {}, sources[0]]
        )
        heading = "default" if name == "default" and chance.random() < 0.7 else f'profile "{name}"'
        if chance.random() < 0.8:
            config += section(heading, settings)
        if chance.random() < 0.3:
            credentials += section(name, keys(f"credentials-{name[:2]}"))
    for file, text in ("config", config), ("credentials", credentials):
        Path(file).write_text(text, newline=chance.choice(["\n", "\r\n"]))
    choices = [
        (0.6, {"AWS_PROFILE": chance.choice(names[1:])}),
        (0.1, {"AWS_DEFAULT_PROFILE": chance.choice(names[1:])}),
        (0.1, {name.upper(): value for name, value in keys("environment").items()}),
        (0.03, {"AWS_ACCESS_KEY_ID": "half"}),
        (0.1, {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": role + "pod"}),
    ]
    return {k: v for share, some in choices if chance.random() < share for k, v in some.items()}


def botocores_key():
    try:
        return boto3.Session().get_credentials().get_frozen_credentials().access_key
    except BotoCoreError as error:
        print(error)
        return None


@pytest.mark.heavy
def test_random_setups_sign_with_the_keys_that_botocore_takes(s3, identities, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")  # botocore ignores AWS_REGION.
    outcomes = set()
    for seed in range(200):
        with monkeypatch.context() as scope:
            settings = draw_setup(random.Random(seed))
            for name, value in settings.items():
                scope.setenv(name, value)
            expected = botocores_key()
            s3.requests.clear()
            done = run("inspect", URL)
        files = [Path(name).read_text() for name in ("config", "credentials")]
        story = "\n".join([f"{seed} {settings}", *files, done.stderr])
        assert {request.caller for request in s3.requests} == {expected} - {None}, story
        assert (done.returncode == 0) == bool(expected), story
        outcomes.add(re.split("[-.]", str(expected))[0])
    assert outcomes >= {
        "None",
        "environment",
        "config",
        "credentials",
        "process",
        "container",
        "la",
        "pod",
    }


def test_a_misspelt_profile_is_named(identities):
    Path("config").write_text("[profile research]\nregion = us-east-1\n")
    assert "'reserach'" in refused(URL, "-o", "out", kind="usage", env={"AWS_PROFILE": "reserach"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(s3, encoding):
    text = (
        f"[default]\naws_access_key_id = key  # mine\naws_secret_access_key = {loopback.SECRET}\n"
    )
    Path("credentials").write_text(text, encoding, newline="\r\n")
    done = run("inspect", URL)
    assert "UTF-16" in done.stderr if encoding == "utf-16" else s3.requests[-1].caller == "key"


def test_the_settings_of_a_profile(s3, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # In case the endpoint were missed.
    with StandIn() as general:
        config = f"""
[default]
aws_access_key_id = key
aws_secret_access_key = {loopback.SECRET}
endpoint_url = {general.endpoint}
services = cluster
request_checksum_calculation = when_required
s3 =
  addressing_style = path
region = eu-north-1

[services cluster]
sts =
  endpoint_url = {general.endpoint}
s3 =
  endpoint_url = {s3.endpoint}
"""
        Path("config").write_text(config)
        assert boto3.Session().client("s3").meta.endpoint_url == s3.endpoint
        ckavg(URL, "-o", s3.url("out"))
    assert not general.requests and "checksum" not in str([dict(r.headers) for r in s3.requests])
    assert "/eu-north-1/" in s3.requests[-1].headers["Authorization"]

    Path("config").write_text(
        config.replace("= path", "= virtual").replace("127.0.0.1", "localhost")
    )
    run("inspect", URL)
    assert s3.requests[-1].headers["Host"].startswith("bucket.localhost:")
    Path("config").write_text(config.replace("[services cluster]", "[services other]"))
    assert "[services cluster]" in refused(URL, "-o", "out", kind="usage")


def test_sts_is_asked_through_the_proxy_and_the_container_is_not(s3, identities):
    Path("config").write_text(
        "[default]\nrole_arn = arn:aws:iam::1:role/lab\ncredential_source = EcsContainer\n"
    )
    with loopback.Server(answer_as_sts) as proxy:
        env = {"http_proxy": proxy.url, "no_proxy": "localhost"}
        env["AWS_ENDPOINT_URL"] = s3.endpoint.replace("127.0.0.1", "localhost")
        ckavg("inspect", URL, env=env)
    assert [path for _, path, _ in proxy.requests] == [os.environ["AWS_ENDPOINT_URL_STS"] + "/"]
    assert s3.requests[-1].caller == "lab.container."


def write_process(life, fails_at=()):
    """Each call prints a key that is named by the call's number."""
    Path("keys.py").write_text(f"""
import datetime, json, sys
with open("calls", "a") as calls:
    calls.write("x")
    number = calls.tell()
zone = datetime.timezone(datetime.timedelta(hours=-5))
expires = datetime.datetime.now(zone) + datetime.timedelta(seconds={life})
keys = dict(AccessKeyId=f"key{{number}}", SecretAccessKey="{loopback.SECRET}")
keys["Expiration"] = expires.isoformat()
sys.exit(1) if number in {fails_at} else print(json.dumps(keys))
""")
    Path("config").write_text(f"[default]\ncredential_process = {sys.executable} -S keys.py\n")


@pytest.mark.heavy
@pytest.mark.parametrize(("life", "wait"), [(20, 10.5), (2, 3)])
def test_keys_are_kept_after_a_failed_renewal_until_they_expire(s3, life, wait):
    write_process(life, fails_at=range(2, 100))

    def be_slow(request, serve, usual=s3.intercept):
        time.sleep(wait if request is s3.requests[0] else 0)
        return usual(request, serve)

    s3.intercept = be_slow
    done = run(URL, "-o", "out")
    assert (done.returncode == 0) == (life > wait) and len(Path("calls").read_text()) > 1
    assert {request.caller for request in s3.requests} == {"key1"}
    assert life > wait or "credential_process" in done.stderr


def test_keys_that_the_server_calls_expired_are_fetched_again(s3):
    write_process(3600)

    def expire(request, serve, usual=s3.intercept):
        if request.caller == "key1" and request.key and request.method == "GET":
            raise Refusal(400, "ExpiredToken")
        return usual(request, serve)

    s3.intercept = expire
    ckavg(URL, "-o", "out")
    assert Path("calls").read_text() == "xx"


@pytest.mark.parametrize("cause", ["an expired token", "another region"])
def test_a_400_that_begins_at_any_request_is_overcome(s3, cause):
    """The response to a HEAD has no body that could give the cause."""
    write_process(3600)
    usual, words = s3.intercept, [URL, "-o", "s3://bucket/out/"]
    ckavg(*words)
    s3.requests.clear()
    ckavg(*words)
    expected = s3.files("out")
    assert "in.safetensors" in expected and "HEAD" in {request.method for request in s3.requests}
    for count in range(len(s3.requests)):
        s3.requests.clear()
        Path("calls").unlink()

        def refuse(request, serve, count=count):
            is_late = request not in s3.requests[:count]
            if is_late and cause == "an expired token" and request.caller == "key1":
                raise Refusal(400, "ExpiredToken")
            if is_late and cause == "another region" and "/garage/" not in str(request.headers):
                fields = "<Code>AuthorizationHeaderMalformed</Code><Region>garage</Region>"
                return 400, {}, f"<Error>{fields}</Error>".encode()
            return usual(request, serve)

        s3.intercept = refuse
        ckavg(*words)
        assert s3.files("out") == expected, count
