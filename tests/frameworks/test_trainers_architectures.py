"""--base on the architectures of transformers 5."""

import transformers

from architecture_merges import *  # noqa: F403


def test_the_release():
    assert transformers.__version__.startswith("5.")
