"""Has OpenNMT-tf 2 restore a checkpoint with version 1's names, and prints what it then holds.

It needs Keras 2 in the place of tf.keras, and so a process of its own.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

os.environ["TF_USE_LEGACY_KERAS"] = "1"
# These are for decoding, scoring and exporting, and have no release for this TensorFlow.
for name in ("ctranslate2", "rouge", "sacrebleu", "tensorflow_addons"):
    sys.modules[name] = mock.MagicMock()
for name in ("optimizers", "optimizers.weight_decay_optimizers"):
    sys.modules[f"tensorflow_addons.{name}"] = mock.MagicMock()


def main(folder):
    import opennmt

    Path("vocabulary").write_text("<blank>\n<s>\n</s>\na\n")
    embedders = [opennmt.inputters.WordEmbedder(4) for _ in range(2)]
    model = opennmt.models.Transformer(
        *embedders, num_layers=1, num_units=4, num_heads=2, ffn_inner_dim=6
    )
    model.initialize({"source_vocabulary": "vocabulary", "target_vocabulary": "vocabulary"})
    upgraded = opennmt.utils.checkpoint.Checkpoint(model, model_dir=folder).restore()
    model.create_variables()
    values = sorted({float(x) for variable in model.variables for x in variable.numpy().flat})
    print(json.dumps({"upgraded": upgraded, "values": values, "count": len(model.variables)}))


if __name__ == "__main__":
    main(sys.argv[1])
