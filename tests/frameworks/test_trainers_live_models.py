"""`average_into` under transformers 5. test_trainers_merging_4.py runs the same under version 4."""

from live_models import *  # noqa: F403
