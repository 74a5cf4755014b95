"""Makes the command in a wheel independent of the conda environment that it was built in.

    python scripts/bundle_libraries.py PACKAGE_FOLDER PREFIX HEADERS_PREFIX

It copies in each library that the command needs, once, and writes their notices beside them.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# Every manylinux system has these, though the environment has copies as well.
FROM_THE_SYSTEM = {"libstdc++.so.6", "libgcc_s.so.1"}

# Code from these packages is compiled into the command, so they too need a notice.
COMPILED_IN = {"cxxopts", "msgpack-cxx", "nlohmann_json", "libtorch", "libstdcxx"}

# Only root could make this folder.
NOWHERE = b"/nonexistent"


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def copy_libraries(programs: list[Path], prefix: Path, bundle: Path) -> list[Path]:
    """Each goes under the one name that it is asked for by, since a wheel cannot hold links."""
    copies: list[Path] = []
    waiting = list(programs)
    while waiting:
        for name in output_of(prefix / "bin/patchelf", "--print-needed", waiting.pop()).split():
            original, copy = prefix / "lib" / name, bundle / name
            if name not in FROM_THE_SYSTEM and original.exists() and not copy.exists():
                shutil.copy(original, copy)
                copies.append(copy)
                waiting.append(copy)
    return copies


def make_portable(binary: Path, prefix: Path, bundle: Path) -> None:
    subprocess.run([output_of(prefix / "bin/g++", "-print-prog-name=strip"), binary], check=True)
    # The older kind of search path, which comes before $LD_LIBRARY_PATH. On a machine for training
    # that often leads to other versions of these libraries.
    search_path = f"$ORIGIN/{os.path.relpath(bundle, binary.parent)}"
    patchelf = prefix / "bin/patchelf"
    subprocess.run([patchelf, "--force-rpath", "--set-rpath", search_path, binary], check=True)
    # conda writes the environment's path into libraries such as OpenSSL, which look there for
    # settings and plug-ins. Once pip has deleted that folder, any user could make it again.
    built_in = os.fsencode(prefix.parent)
    assert len(built_in) >= len(NOWHERE)
    binary.write_bytes(binary.read_bytes().replace(built_in, NOWHERE.ljust(len(built_in), b"/")))


def notice_of(package: dict[str, Any]) -> str:
    # Most packages keep theirs under info, and GCC's under share.
    found = Path(package["extracted_package_dir"]).glob("*/licenses/**/*")
    files = sorted(file for file in found if file.is_file())
    texts = [file.read_text(errors="replace") for file in files]
    if not texts:
        sys.exit(f"the package {package['name']} has no licence text")
    title = f"{package['name']} {package['version']} ({package['license']})"
    return "\n".join(["=" * 100, title, "=" * 100, "", *texts])


def gather_notices(libraries: list[Path], prefixes: list[Path]) -> str:
    records = [file for prefix in prefixes for file in prefix.glob("conda-meta/*.json")]
    packages = sorted((json.loads(file.read_bytes()) for file in records), key=lambda p: p["name"])
    bundled = {f"lib/{library.name}" for library in libraries}
    used = [p for p in packages if p["name"] in COMPILED_IN or bundled & set(p["files"])]
    unexplained = bundled.union(COMPILED_IN).difference(*([p["name"], *p["files"]] for p in used))
    if unexplained:
        sys.exit(f"no package has the notice for {sorted(unexplained)}")
    introduction = (
        "ckavg's command comes with code from these conda-forge packages. The recipe of each,\n"
        "which names its source, is among the feedstocks at https://github.com/conda-forge.\n"
    )
    return "\n".join([introduction, *map(notice_of, used)])


def main(package: Path, prefix: Path, headers_prefix: Path) -> None:
    bundle = package / "lib/ckavg"
    bundle.mkdir(parents=True, exist_ok=True)
    programs = [package / "bin/ckavg", *bundle.iterdir()]
    libraries = copy_libraries(programs, prefix, bundle)
    for binary in programs + libraries:
        make_portable(binary, prefix, bundle)
    notices = gather_notices(libraries, [prefix, headers_prefix])
    (package / "THIRD_PARTY_NOTICES.txt").write_text(notices, encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
