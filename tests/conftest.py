import gc
import os

import pytest

# Importing a framework or loading a large pickle makes millions of objects that stay alive. By
# default, the collector would stop to search them for cycles after every 700 or 2,000.
gc.set_threshold(100_000)

# No test may ask a cloud's metadata service for keys, use the developer's own, or send telemetry.
for name in list(os.environ):
    if name.startswith(("AWS_", "GOOGLE_", "GCE_", "NO_GCE_", "STORAGE_EMULATOR_", "CKAVG_GCS_")):
        del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    CKAVG_GCS_ENDPOINT="http://127.0.0.1:9",
    CLOUDSDK_CONFIG=os.devnull,
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
)

pytest.register_assert_rewrite(
    "architecture_merges",
    "merge_inputs",
    "command",
    "checkpoints",
    "contract",
    "conformance",
    "peft_merges",
    "jax_runs",
    "layouts",
    "live_models",
    "real_runs",
    "manual",
    "objects",
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Every test starts in an empty folder, so that it can use short relative names."""
    monkeypatch.chdir(tmp_path)
