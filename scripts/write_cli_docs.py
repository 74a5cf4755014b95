"""Puts each command's --help into docs/cli.md. A test fails when that is out of date.

python scripts/write_cli_docs.py build/bin/ckavg docs/cli.md
"""

import subprocess
import sys
from pathlib import Path

MARK = "<!-- The rest is written by scripts/write_cli_docs.py. -->\n"


def main(ckavg: str, page: Path) -> None:
    def help_of(*command: str) -> str:
        return subprocess.check_output([ckavg, *command, "--help"], text=True)

    names = [line.split()[0] for line in help_of().split("\nCommands")[1].splitlines()[1:]]
    sections = [f"\n## ckavg {name}\n\n```text\n{help_of(name)}```\n" for name in names]
    page.write_text(page.read_text().split(MARK)[0] + MARK + "".join(sections))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
