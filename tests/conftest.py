import pytest

pytest.register_assert_rewrite("command", "checkpoints", "objects")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Every test starts in an empty folder, so that it can use short relative names."""
    monkeypatch.chdir(tmp_path)
