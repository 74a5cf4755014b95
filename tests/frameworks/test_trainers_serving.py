"""A published model, fine-tuned with LoRA in the real Trainer, and merged as the manual says."""

import shutil

import peft
import pytest
import torch
import transformers

from command import ckavg, codes
from manual import follow

NAME = "distilbert/distilgpt2"
SENTENCES = [f"The checkpoint of step {n} was saved after step {n - 1}." for n in range(10, 42)]


def test_the_manuals_recipe_for_lora():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(SENTENCES, return_tensors="pt")["input_ids"]
    data, held_out = [{"input_ids": row, "labels": row} for row in tokens[:24]], tokens[24:]
    config = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules=["c_attn", "c_proj"], task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME), config)
    arguments = transformers.TrainingArguments(
        "runs/lora",
        max_steps=6,
        save_steps=1,
        learning_rate=3e-3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()

    def loss_of(each):
        with torch.no_grad():
            return each.eval()(held_out, labels=held_out).loss.item()

    merged = follow("docs/merging.md", "Adapters into their base", transformers=transformers)[
        "model"
    ]
    assert (
        transformers.AutoTokenizer.from_pretrained("merged")(SENTENCES)["input_ids"]
        == tokens.tolist()
    )
    shutil.rmtree("merged")  # It is large, and the disk may be small.
    ckavg("runs/lora", "--last", 5, "--lora", "exact", "-o", "exact")
    base = model.unload()
    before, exact = loss_of(base), loss_of(peft.PeftModel.from_pretrained(base, "exact"))
    print(f"The base's loss is {before}, the exact mean's {exact}, the merge's {loss_of(merged)}")
    assert exact < before - 0.05 and loss_of(merged) == pytest.approx(exact, abs=1e-5)


def test_a_fine_tune_of_t5_needs_no_warning():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    model.shared.weight.data += 0.01
    model.save_pretrained("tuned")
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained("tuned")
    base = "hf://google-t5/t5-small"
    assert codes(ckavg("tuned", base, "--align", "-o", "out", "--dry-run")) == []
    assert codes(ckavg("tuned", "--base", base, "-o", "out", "--dry-run")) == []
    shutil.rmtree("tuned")
