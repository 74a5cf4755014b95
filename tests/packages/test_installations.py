"""What scripts/lib/targets.sh has built and installed in build/packages."""

import hashlib
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import ckavg
from checkpoints import assert_mean, load, save, training_state
from command import BUILD, ROOT

PACKAGES = BUILD / "packages"
(WHEEL,) = PACKAGES.glob("dist/*.whl")
STATES = [training_state(seed) for seed in (1, 2, 3)]
# They are on every system that manylinux_2_28 describes.
SYSTEM = r"ld-linux.*|linux-vdso.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so\.\d"


@pytest.fixture(params=["from-wheel", "from-git"])
def installation(request):
    return PACKAGES / request.param


def package_in(installation):
    return next(installation.glob("lib/python*/site-packages/ckavg"))


def binaries_in(installation):
    files = [file for file in package_in(installation).rglob("*") if file.is_file()]
    return [file for file in files if file.read_bytes().startswith(b"\x7fELF")]


def output_of(*command, **variables):
    """With nothing of the tests' environment but the way to their bucket."""
    env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    return subprocess.check_output(command, text=True, env={**env, **variables})


def write_run(folder):
    for step, state in enumerate(STATES, 1):
        save(Path(folder, f"checkpoint{step}.pt"), state)
    return folder


def check(path, count):
    assert_mean(load(path)["model"], [state["model"] for state in STATES[::-1][:count]])


def test_a_local_run(installation):
    output_of(installation / "bin/ckavg", write_run("run"), "--last", "3", "-o", "command.pt")
    program = "import ckavg; ckavg.average('run', 'package.pt', last=2); print(ckavg.__version__)"
    assert output_of(installation / "bin/python", "-c", program).strip() == ckavg.__version__
    check("command.pt", 3)
    check("package.pt", 2)
    assert {"py.typed", "callbacks"} <= set(os.listdir(package_in(installation)))


def test_a_run_in_minio(installation, bucket):
    run = bucket.upload(write_run("run"))
    output_of(installation / "bin/ckavg", run, "--last", "3", "-o", bucket.url("out.pt"))
    check(bucket.download("out.pt"), 3)


def test_the_script_that_builds_and_runs_in_place():
    """As the README has it, and then as the command, from another folder."""
    script = ROOT / "scripts/run"
    assert "Held-out loss of the average" in subprocess.check_output([script], text=True)
    subprocess.run([script, write_run("run"), "--last", "3", "-o", "out.pt"], check=True)
    check("out.pt", 3)


def test_the_wheel_speaks_tls():
    """The tests of web servers, on the installed command."""
    env = {**os.environ, "CKAVG_BUILD": str(package_in(PACKAGES / "from-wheel"))}
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/remote/test_web.py"]
    subprocess.run(command, env=env, check=True)


def test_the_wheel_in_a_minimal_debian(bucket):
    debian = PACKAGES / "debian"
    assert not [*debian.glob("usr/bin/*cc"), *debian.glob("usr/lib/*/libcurl*")]
    # As any container has it. The loader reads /proc to find the libraries beside a program.
    enter = ["unshare", "--fork", "--pid", "--mount-proc", f"--root={debian}"]
    enter[:0] = ["sudo", "-E"] if os.geteuid() else []
    bucket.upload(write_run(debian / "tmp/run"), "run")
    for run, output in ("/tmp/run", "local.pt"), (bucket.url("run"), "remote.pt"):
        output_of(*enter, "/opt/ckavg/bin/ckavg", run, "--last", "3", "-o", f"/tmp/{output}")
        check(debian / "tmp" / output, 3)


def test_a_type_checker_knows_the_options():
    Path("user.py").write_text(
        "import ckavg\n"
        "ckavg.average('run', 'out', last=5, key=['a'], lora='exact', normalize=False)\n"
        "ckavg.average('run', 'out', lats=5)\n"
        "ckavg.ring('a', save_dir='b', epoch=1, offset=None, running='median')\n"
        "ckavg.callbacks.TrainerCallback('out', 5, max_checkpoints_kept='two')\n"
    )
    mypy = Path(sys.prefix).parent / "lint/bin/mypy"
    check = [mypy, "--python-executable", PACKAGES / "from-wheel/bin/python", "user.py"]
    found = subprocess.run(check, capture_output=True, text=True, env={}).stdout
    assert re.findall(r"^user.py:(\d): error", found, re.M) == ["3", "4", "5"], found


def test_auditwheel_accepts_the_wheel():
    tag = f"manylinux_2_28_{os.uname().machine}"
    assert WHEEL.name == f"ckavg-{ckavg.__version__}-py3-none-{tag}.whl"
    report = output_of(Path(sys.prefix).parent / "release/bin/auditwheel", "show", WHEEL)
    found = re.search(r'platform tag: "manylinux_2_(\d+)_', " ".join(report.split()))
    assert int(found[1]) <= 28, report


def test_each_library_is_there_once_and_stripped(installation):
    binaries = binaries_in(installation)
    stems = {file.name.split(".so")[0] for file in binaries}
    digests = {hashlib.sha256(file.read_bytes()).digest() for file in binaries}
    assert len(stems) == len(digests) == len(binaries) > 10
    for file in binaries:
        assert not re.search(r"\.symtab|\.debug_", output_of("readelf", "-SW", file)), file


def test_nothing_is_looked_for_outside_the_package(installation):
    for file in binaries_in(installation):
        (search_path,) = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", output_of("readelf", "-d", file))
        assert re.fullmatch(r"\$ORIGIN/[^:]*", search_path), file
        # Nor settings and plug-ins, in the folder that it was built in.
        assert not re.search(rb"/deps/(wheel|headers)|left-behind", file.read_bytes()), file
        # The tests' own environment has other builds of the same libraries.
        listing = output_of("ldd", file, LD_LIBRARY_PATH=f"{sys.prefix}/lib")
        for name, path in re.findall(r"(\S+) => (.*)", listing):
            assert re.fullmatch(SYSTEM, name) or path.startswith(str(installation)), (file, path)


def test_the_notices_cover_what_is_bundled(installation):
    notices = (package_in(installation) / "THIRD_PARTY_NOTICES.txt").read_text()
    titles = re.findall(r"^={100}\n(\S+) ", notices, re.M)
    assert {"libcurl", "openssl", "isa-l", "aws-c-auth", "fmt", "libtorch"} <= set(titles)
    assert "Daniel Stenberg" in notices and "GCC RUNTIME LIBRARY EXCEPTION" in notices


def test_the_sizes():
    members = zipfile.ZipFile(WHEEL).infolist()
    transport = package_in(PACKAGES / "from-wheel") / "lib/ckavg/libckavg_transport.so"
    for_urls = {transport.name, *re.findall(r"(\S+) =>", output_of("ldd", transport))}
    assert sum(m.compress_size for m in members if Path(m.filename).name not in for_urls) < 5e6
    assert WHEEL.stat().st_size < 9e6


def test_the_build_from_git_leaves_nothing_large():
    left = [file for file in (PACKAGES / "left-behind").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in left) < 100e6


def test_the_sdist_holds_nothing_that_was_built():
    (sdist,) = PACKAGES.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        top = {name.split("/")[1] for name in archive.getnames()}
    assert {"src", "CMakeLists.txt"} <= top and not {"build", ".deps", "dist"} & top
