import re
import shutil
import subprocess
import sys
from pathlib import Path

from command import CKAVG, ROOT


def test_the_command_reference_is_the_help():
    shutil.copy(ROOT / "docs/cli.md", "cli.md")
    subprocess.run(
        [sys.executable, ROOT / "scripts/write_cli_docs.py", CKAVG, "cli.md"], check=True
    )
    assert Path("cli.md").read_text() == (ROOT / "docs/cli.md").read_text()


def test_each_guarantee_names_a_test_that_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"(test_\w+)`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 20 and [name for name in named if f"def {name}(" not in source] == []


def test_the_demonstration_shows_a_gain():
    text = subprocess.check_output([sys.executable, ROOT / "scripts/demo.py", CKAVG], text=True)
    last, average = map(float, re.findall(r"Held-out loss.* ([\d.]+)", text))
    assert average < last
