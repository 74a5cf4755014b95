"""Runs the built ckavg as a user would."""

import itertools
import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("CKAVG_BUILD", ROOT / "build"))
CKAVG = str(BUILD / "bin" / "ckavg")

# For the Python package, here and in the programs that the tests start.
os.environ["CKAVG_EXECUTABLE"] = CKAVG
os.environ["PYTHONPATH"] = str(ROOT / "src" / "python")

READS = "open,stat,pread"
WRITES = "mkdir,fallocate,pwrite,fsync,link,rename,renameat2,remove,rmdir,unlinkat"


def run(*args, env=None, **options):
    return subprocess.run(
        [CKAVG, *map(str, args)],
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env={**os.environ, **(env or {})},
        timeout=600,
        **options,
    )


def _with_json(args):
    end = args.index("--") if "--" in args else len(args)
    return [*args[:end], "--json", *args[end:]]


def ckavg(*args, **options):
    """Gives the JSON result of a command that must succeed."""
    done = run(*_with_json(args), **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*args, kind, **options):
    """Gives the message of a command that must fail, and checks that it changed nothing."""
    before = snapshot(".")
    done = run(*_with_json(args), **options)
    assert done.returncode == (2 if kind == "usage" else 1), done.stderr
    error = json.loads(done.stdout)["error"]
    assert error["kind"] == kind, error
    assert error["message"] in done.stderr
    assert len(error["message"]) < 1000
    assert snapshot(".") == before
    return error["message"]


def codes(result):
    """Those of a result's warnings."""
    return [item["code"] for item in result["diagnostics"] if item["severity"] == "warning"]


def chosen(*args):
    """The names of the checkpoints that a selection gives, in the order of the sum."""
    result = ckavg(*args, "-o", "unwritten", "--dry-run")
    return [Path(item["path"]).name for item in result["inputs"]]


def snapshot(path):
    """A file's bytes, or all that a folder holds."""
    path = Path(path)
    if path.is_dir():
        return {child.name: snapshot(child) for child in path.iterdir()}
    return path.read_bytes() if path.is_file() else None


def fault_env(fault, calls="", at=1, mark="/dev/null"):
    return {
        "LD_PRELOAD": str(BUILD / "tests" / "libfaults.so"),
        "FAULT": fault,
        "FAULT_CALLS": calls,
        "FAULT_AT": str(at),
        "FAULT_MARK": str(mark),
    }


def with_each_fault(args, fault, calls, prepare, env=None):
    """Runs the command once for each of its `calls`, with that one disturbed."""
    with tempfile.TemporaryDirectory() as folder:
        for at in itertools.count(1):
            mark = Path(folder, str(at))
            prepare()
            done = run(*args, env={**fault_env(fault, calls, at, mark), **(env or {})})
            if not mark.exists():
                assert done.returncode == 0, done.stderr
                assert at > 1, f"the command made none of the calls {calls}"
                print(f"injected {at - 1} faults")
                return
            yield done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


@contextmanager
def stopped_midway(*args, stderr=subprocess.PIPE):
    """Holds the command at its first write for the length of the block, then lets it finish."""
    env = {**os.environ, **fault_env(f"signal:{signal.SIGSTOP:d}", "pwrite")}
    process = subprocess.Popen([CKAVG, *args], stderr=stderr, text=True, env=env)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGCONT)
        process.wait()
