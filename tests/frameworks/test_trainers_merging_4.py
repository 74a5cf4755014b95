"""--base and `average_into` against PEFT 0.18, under transformers 4. In its own process."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix).parent / "transformers4"))

import peft
import transformers

from live_models import *  # noqa: F403
from peft_merges import *  # noqa: F403


def test_the_releases():
    assert transformers.__version__.startswith("4.") and peft.__version__.startswith("0.18.")
