"""The examples in the docs, so that the tests run the very text that users read."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from command import CKAVG, ROOT, wait_until


def examples(page, language):
    text = (ROOT / page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found, f"{page} has no {language} example"
    return found


def sections(page):
    """The shell and Python examples under each heading, as pairs of language and code."""
    found, heading = {}, None
    pattern = r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```"
    for title, language, code in re.findall(pattern, (ROOT / page).read_text(), re.M | re.S):
        heading = title or heading
        if language in ("sh", "python"):
            found.setdefault(heading, []).append((language, code))
    return found


def _run_in_shell(code, until):
    env = {**os.environ, "PATH": f"{Path(CKAVG).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+") as log:
        command = ["bash", "-euo", "pipefail", "-c", code]
        with subprocess.Popen(command, env=env, stderr=log, start_new_session=True) as shell:
            if until:
                try:
                    wait_until(lambda: until() or shell.poll() is not None)
                finally:
                    if shell.poll() is None:
                        os.killpg(shell.pid, signal.SIGTERM)
        log.seek(0)
        said = log.read()
    assert until() if until else shell.returncode == 0, said
    assert "ckavg: warning" not in said, said


def follow(page, heading, until=None, **names):
    """Runs a section's examples in the current folder, and checks that none gives a warning.

    The Python ones start with `names`, and what they leave is returned. A command that runs for
    ever is stopped once `until()` is true.
    """
    for language, code in sections(page)[heading]:
        if language == "sh":
            _run_in_shell(code, until)
        else:
            exec(code, names)
    return names


def write_script(path, body):
    Path(path).write_text(f"#!/bin/sh\n{body}\n")
    Path(path).chmod(0o755)
