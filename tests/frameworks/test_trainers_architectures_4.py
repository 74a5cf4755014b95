"""--base on the architectures of transformers 4, with PEFT 0.18. In its own process."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix).parent / "transformers4"))

import transformers

from architecture_merges import *  # noqa: F403


def test_the_release():
    assert transformers.__version__.startswith("4.")
