"""--base on the architectures of transformers, each trained in every way of `architectures`.

By default the tests take one architecture of each family. `CKAVG_ARCHITECTURES=all` takes every
class whose config can be shrunk. tests/frameworks/test_trainers_architectures*.py run the tests
once for each release of transformers.
"""

import json
import os
import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from architectures import TRAININGS, WIDTHS, class_names, differing_tensors, save_base
from command import ckavg, codes, run

UNTYING = {"embedding", "embedding-with-tables", "head", "saved-embedding", "saved-head"}

# For each family, the trainings that may be refused or get a warning. The others must merge.
FAMILIES = {
    "Qwen3ForCausalLM": set(),
    "Gemma2ForCausalLM": set(),
    "GPT2LMHeadModel": set(),
    "FalconMambaForCausalLM": set(),
    "PhimoeForCausalLM": set(),
    "GraniteMoeForCausalLM": set(),
    "BioGptForCausalLM": set(),  # Its head has an unusual name, and no bias.
    "CTRLLMHeadModel": {"grown"},  # Its embedding has an unusual name.
    "BertForMaskedLM": set(),
    "RobertaForMaskedLM": set(),
    "DistilBertForMaskedLM": set(),
    "ModernBertForMaskedLM": set(),
    "EsmForMaskedLM": set(),
    "WhisperForConditionalGeneration": set(),
    "BartForConditionalGeneration": UNTYING,
    "T5ForConditionalGeneration": UNTYING,
    "Gemma3ForConditionalGeneration": set(),
    "Blip2ForConditionalGeneration": {"tokens"},
    "LlavaForConditionalGeneration": {"tokens"},
    "SwinForImageClassification": {"fine-tune"},  # Loading restores the config's count of layers.
    "SegformerForImageClassification": set(),
}

# Kosmos-2 zeroes the row of its padding token whenever it is loaded untied.
UNLOADABLE = {"Kosmos2ForConditionalGeneration": UNTYING}

IS_WHOLE = os.environ.get("CKAVG_ARCHITECTURES") == "all"
transformers.logging.disable_progress_bar()


def outcome_of(folder, kind, expected):
    """Merges the training in `folder`, and fails if the output is wrong with no warning."""
    done = run(folder, "--base", "base", "-o", "merged", "--no-fsync", "--json")
    result = json.loads(done.stdout)
    if done.returncode != 0:
        assert result["error"]["kind"] in ("mismatch", "unsupported"), result
        assert not os.path.exists("merged")
        return "refused"
    if codes(result):
        return "warned"
    assert differing_tensors(kind, "merged", expected) == [], folder
    return "merged"


def outcomes_for(name, base):
    outcomes = {}
    for training, train in TRAININGS.items():
        if training not in UNLOADABLE.get(name, ()) and (trained := train(base, training)):
            outcomes[training] = outcome_of(training, *trained)
        for folder in training, "merged":
            shutil.rmtree(folder, ignore_errors=True)
    assert "fine-tune" in outcomes
    doubtful = {training for training, outcome in outcomes.items() if outcome != "merged"}
    assert doubtful <= FAMILIES.get(name, doubtful), outcomes
    return outcomes


@pytest.mark.parametrize("name", class_names() if IS_WHOLE else FAMILIES)
def test_no_architecture_is_silently_wrong(name, tmp_path, record_property):
    base = save_base(name)
    if base is None and name not in FAMILIES:
        pytest.skip("no shrunken config of this class builds and loads")
    record_property("outcomes", json.dumps(outcomes_for(name, base)))
    shutil.rmtree(tmp_path)  # The models of all the architectures together take many gigabytes.


TIED = ["Gemma2ForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration"]


@pytest.mark.parametrize("name", TIED)
def test_a_base_that_stores_every_tied_name(name):
    """Models from before safetensors are stored so."""
    base = save_base(name)
    torch.save(base.from_pretrained("base").state_dict(), "base/pytorch_model.bin")
    os.remove("base/model.safetensors")
    outcomes_for(name, base)


@pytest.mark.parametrize("name", [*TIED, "GPT2LMHeadModel", "DistilBertForMaskedLM"])
def test_shapes_that_are_equal_by_chance(name):
    """The vocabulary, the positions and every layer have one size, so no shape shows a role."""
    smaller = {39: 31, 40: 32, 48: 32, 128: 32}
    widths = {key: smaller.get(size, size) for key, size in WIDTHS.items()}
    outcomes_for(name, save_base(name, widths))


@pytest.mark.parametrize("name", [*TIED, "WhisperForConditionalGeneration", "Qwen3ForCausalLM"])
def test_a_state_dict_has_the_tied_names_that_safetensors_omits(name):
    model = save_base(name).from_pretrained("base")
    ckavg("base", "--format", "state-dict", "-o", "weights.pt", "--strict")
    assert_close(dict(torch.load("weights.pt")), dict(model.state_dict()), atol=0, rtol=0)
