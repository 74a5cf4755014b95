"""Real servers of buckets, other than MinIO. Each listens on 127.0.0.1, and gives its endpoint."""

import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import loopback
from command import ROOT, wait_until

DEPS = Path(os.environ.get("CKAVG_DEPS", ROOT / ".deps"))


def free_ports(count):
    with ExitStack() as probes:
        servers = [
            probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def running(command, folder, is_ready=lambda: True, **settings):
    log = folder / f"{Path(command[0]).name}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*map(str, command)],
            cwd=folder,
            stdout=output,
            stderr=output,
            env=os.environ | settings,
        ) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or is_ready())
            assert server.poll() is None, log.read_text()
            yield
        finally:
            server.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def seaweedfs(folder):
    identity = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
    identity["credentials"] = [{"accessKey": loopback.KEY, "secretKey": loopback.SECRET}]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    kinds = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(kinds, free_ports(len(kinds))))
    command = [DEPS / "seaweedfs/bin/weed", "server", "-dir=.", "-s3", "-s3.config=s3.json"]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=200", "-master.raftHashicorp"]
    command += [f"-{kind}={port}" for kind, port in ports.items()]
    with running(command, folder, lambda: listens(ports["s3.port"])):
        yield f"http://127.0.0.1:{ports['s3.port']}"


# Garage accepts only keys of this form.
GARAGE_KEY, GARAGE_SECRET = "GK" + "0" * 24, "1" * 64


@contextmanager
def garage(folder):
    """Its region is not the one that the tests' settings name, so ckavg has to learn the region."""
    port, rpc = free_ports(2)
    (folder / "garage.toml").write_text(
        f"""
        metadata_dir = "meta"
        data_dir = "data"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{rpc}"
        rpc_public_addr = "127.0.0.1:{rpc}"
        rpc_secret = "{GARAGE_SECRET}"
        [s3_api]
        s3_region = "garage"
        api_bind_addr = "127.0.0.1:{port}"
        """
    )
    command = [DEPS / "garage/bin/garage", "-c", "garage.toml"]

    def tell(*words):
        return subprocess.check_output([*command, *words], cwd=folder, text=True)

    with running([*command, "server"], folder, lambda: listens(port) and listens(rpc)):
        tell("layout", "assign", "-z", "here", "-c", "1G", tell("node", "id", "-q").split("@")[0])
        tell("layout", "apply", "--version", "1")
        tell("key", "import", "--yes", GARAGE_KEY, GARAGE_SECRET)
        tell("key", "allow", "--create-bucket", GARAGE_KEY)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def rclone(folder):
    (port,) = free_ports(1)
    (folder / "data").mkdir()
    command = [
        DEPS / "rclone/bin/rclone",
        "serve",
        "s3",
        "data",
        "--config=",
        f"--addr=127.0.0.1:{port}",
    ]
    command += [f"--auth-key={loopback.KEY},{loopback.SECRET}"]
    with running(command, folder, lambda: listens(port)):
        yield f"http://127.0.0.1:{port}"


CEPH_CONFIG = """[global]
fsid = {fsid}
mon host = v2:127.0.0.1:{monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
ms bind msgr1 = false
run dir = {folder}
admin socket =
log file = {folder}/$name.txt
mon cluster log file = {folder}/cluster.txt
mon data = {folder}/mon
mon data avail crit = 0
osd data = {folder}/osd
osd objectstore = memstore
memstore device bytes = 2147483648
osd pool default size = 1
osd pool default pg num = 1
osd crush chooseleaf type = 0
rgw frontends = beast endpoint=127.0.0.1:{gateway}
"""


@contextmanager
def ceph(folder):
    """Debian's radosgw, with one monitor and one OSD that keeps its data in memory."""
    fsid, (monitor, gateway) = str(uuid.uuid4()), free_ports(2)
    config = folder / "ceph.conf"
    config.write_text(
        CEPH_CONFIG.format(fsid=fsid, monitor=monitor, gateway=gateway, folder=folder)
    )

    def call(program, *arguments):
        command = [program, "-c", config, *arguments]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=120)

    def daemon(program, *arguments, port=None):
        command = [program, "-c", config, "-f", *arguments]
        return daemons.enter_context(running(command, folder, lambda: not port or listens(port)))

    with ExitStack() as daemons:
        call("ceph-mon", "--mkfs", "-i", "a", "--public-addrv", f"v2:127.0.0.1:{monitor}")
        daemon("ceph-mon", "-i", "a", port=monitor)
        (folder / "osd").mkdir()
        call("ceph", "osd", "new", osd := str(uuid.uuid4()))
        call("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", osd)
        daemon("ceph-osd", "-i", "0")
        daemon("radosgw", port=gateway)
        keys = [f"--access-key={loopback.KEY}", f"--secret={loopback.SECRET}"]
        call("radosgw-admin", "user", "create", "--uid=tests", "--display-name=tests", *keys)
        yield f"http://127.0.0.1:{gateway}"


@contextmanager
def gcs_emulator(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    with running([*command, "--host=127.0.0.1", f"--port={port}"], folder, lambda: listens(port)):
        yield f"http://127.0.0.1:{port}"
