"""The `ckavg` command of an installed wheel."""

import os
import sys

from ckavg._command import executable


def main() -> None:
    os.execv(executable(), ["ckavg", *sys.argv[1:]])


if __name__ == "__main__":
    main()
