"""Real servers that are too large or too slow for CI. `scripts/test --servers` runs these."""

import pytest

import loopback
import servers
from buckets import RealBucket
from contract import check_contract, check_copying, check_names, check_replacing, check_ring


@pytest.mark.parametrize(
    ("name", "warnings"), [("ceph", []), ("rclone", ["unguarded"]), ("garage", ["unguarded"])]
)
def test_the_contract_a_ring_and_replacing(name, warnings, tmp_path_factory, monkeypatch):
    if name == "garage":
        monkeypatch.setattr(loopback, "KEY", servers.GARAGE_KEY)
        monkeypatch.setattr(loopback, "SECRET", servers.GARAGE_SECRET)
    with getattr(servers, name)(tmp_path_factory.mktemp(name)) as endpoint:
        bucket = RealBucket(endpoint)
        for variable, value in bucket.settings().items():
            monkeypatch.setenv(variable, value)
        check_contract(bucket)
        check_ring(bucket, warnings)
        check_replacing(bucket)
        check_copying(bucket)
        check_names(bucket)
