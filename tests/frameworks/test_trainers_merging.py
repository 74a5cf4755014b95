"""--base against the real PEFT, under transformers 5."""

import transformers

from peft_merges import *  # noqa: F403


def test_the_release():
    assert transformers.__version__.startswith("5.")
