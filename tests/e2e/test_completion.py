"""The real shells complete a line with the scripts that ckavg prints."""

import os
import pty
import re
import select
import subprocess
from pathlib import Path

import pytest

from command import CKAVG, run, wait_until

SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source <(ckavg completion bash)"),
    "zsh": (["zsh", "-f", "-i"], "autoload compinit; compinit -uD; source <(ckavg completion zsh)"),
    "zsh, from a file": (
        ["zsh", "-f", "-i"],
        "ckavg completion zsh > functions/_ckavg; fpath+=($PWD/functions); "
        "autoload compinit; compinit -uD",
    ),
}

# What is typed before the Tab key, and the last word after it.
LINES = {
    "ins": "inspect",
    "--drop": "--drop-optimizer",
    "run --num-ep": "--num-epoch-checkpoints",
    "ring --pru": "--prune-inputs",
    "diff --pru": "--pru",
    "run --format safe": "safetensors",
    "run --lora=ex": "--lora=exact",
    "search run --strategy gr": "greedy",
    "watch run --allow same-s": "same-step",
    "run --last some": "some",
    "run -o some": "some file.pt",
    "diff some": "some file.pt",
    "completion f": "fish",
}


@pytest.fixture(autouse=True)
def a_users_folder(in_scratch_folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(CKAVG).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("TERM", "xterm")
    Path("some file.pt").touch()
    Path("functions").mkdir()


@pytest.mark.parametrize("shell", SHELLS)
def test_the_tab_key(shell):
    command, set_up = SHELLS[shell]
    terminal, device = pty.openpty()
    result = Path("last-words")

    def type_and_wait(line):
        def has_run():
            while select.select([terminal], [], [], 0)[0]:
                os.read(terminal, 65536)
            return result.exists() and result.read_text().endswith("\n")

        result.unlink(missing_ok=True)
        os.write(terminal, f"{line}\n".encode())
        wait_until(has_run, 30)
        return result.read_text().strip().removesuffix("=")

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            recorder = 'ckavg() { printf "%s\\n" "${@: -1}" > last-words; }'
            type_and_wait(f"{set_up}; {recorder}; ckavg ready")
            assert {line: type_and_wait(f"ckavg {line}\t") for line in LINES} == LINES
        finally:
            process.kill()


def fish_offers(*lines):
    script = "ckavg completion fish | source; for line in $argv; complete -C $line; echo; end"
    command = ["fish", "--no-config", "-c", script, "--", *(f"ckavg {line}" for line in lines)]
    blocks = re.split(r"^\n", subprocess.check_output(command, text=True), flags=re.M)
    return [[offer.split("\t")[0] for offer in block.splitlines()] for block in blocks[:-1]]


def test_fish():
    for (line, expected), offers in zip(LINES.items(), fish_offers(*LINES), strict=True):
        assert offers[:1] == ([] if line.endswith(" " + expected) else [expected]), line


@pytest.mark.parametrize("command", ["average", "inspect", "ring", "watch", "search", "commit"])
def test_every_option_of_the_help_is_offered(command):
    options = re.findall(r"^ {2,6}(?:-\w, )?(--[\w-]+)", run(command, "--help").stdout, re.M)
    script = (
        f"source <(ckavg completion bash); COMP_WORDS=(ckavg {command} --); COMP_CWORD=2; "
        '_ckavg; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == options
    assert sorted(fish_offers(f"{command} --")[0]) == sorted(options)


@pytest.mark.parametrize("words", [[], ["tcsh"], ["bash", "zsh"]])
def test_another_shell_is_refused(words):
    done = run("completion", *words)
    assert (done.returncode, done.stdout) == (2, "") and "bash, zsh or fish" in done.stderr
