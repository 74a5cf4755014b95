"""Any pickle that Python writes comes back equal after an edit."""

import zipfile

import pytest
import torch

from checkpoints import average, load, save
from objects import Generator, assert_alike


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_random_objects_survive_an_edit(protocol, zipped):
    for seed in range(25):
        generator = Generator(f"{seed} {protocol} {zipped}")
        # What is dropped comes first, so that the rest refers to objects that it defined.
        state = {
            "optimizer": [generator.value() for _ in range(3)],
            "model": {"w": torch.ones(2)},
            "rest": [generator.value() for _ in range(10)],
        }
        save("in.pt", state, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        found = average(["in.pt"], "--drop-optimizer", "--dtype", "float16")
        assert zipfile.is_zipfile("out.pt") == zipped
        assert list(found) == ["model", "rest"] and found["model"]["w"].dtype == torch.float16
        assert_alike(found["rest"], load("in.pt")["rest"])


def test_the_comparison_sees_values_and_sharing():
    shared = [1]
    for a, b in [([shared, shared], [[1], [1]]), ([0.0], [-0.0]), ({1: 2}, {1: 3}), ([1], (1,))]:
        for pair in ((a, b), (b, a)):
            with pytest.raises(AssertionError):
                assert_alike(*pair)
