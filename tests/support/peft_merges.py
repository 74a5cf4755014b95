"""Tests of --base in which the real PEFT trains each adapter, and transformers loads the output.

They run once for each release of those libraries, from tests/frameworks/test_trainers_merging*.py.
"""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from command import ckavg, codes, refused

IS_5 = transformers.__version__.startswith("5.")
TOKENS = {"input_ids": torch.arange(4 * 8).view(4, 8) % 29}
PIXELS = {"pixel_values": torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 40, "num_key_value_heads": 2, "tie_word_embeddings": False}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}


def llama(**more):
    settings = {**TEXT, "attention_bias": True, "mlp_bias": True, **more}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def tied_llama():
    return llama(tie_word_embeddings=True)


def gpt2(kind=transformers.GPT2LMHeadModel, **more):
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return kind(transformers.GPT2Config(**sizes, pad_token_id=39, **more))


def mixtral(**more):
    settings = {**TEXT, "num_local_experts": 3, "num_experts_per_tok": 2, **more}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))


def qwen_moe():
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**TEXT, **sizes))


def gpt_oss():
    sizes = {**TEXT, "intermediate_size": 16, "num_local_experts": 3, "num_experts_per_tok": 2}
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, head_dim=8))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION, num_labels=5))


def llava(**more):
    towers = {
        "text_config": transformers.LlamaConfig(**{**TEXT, **more}),
        "vision_config": transformers.CLIPVisionConfig(**VISION),
    }
    config = transformers.LlavaConfig(**towers, image_token_index=39, image_seq_length=4, **more)
    return transformers.LlavaForConditionalGeneration(config)


def qwen_vl():
    rope = {"type": "mrope", "mrope_section": [1, 1, 2]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config={**TEXT, "rope_scaling": rope}, vision_config=vision
    )
    return transformers.Qwen2VLForConditionalGeneration(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, vocab_size=40))


def save_base(build, kind=None, **options):
    """Gives the model as from_pretrained reads it back, with its names in memory."""
    torch.manual_seed(0)
    model = build()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("base", max_shard_size="20KB")
    return (kind or type(model)).from_pretrained("base", **options)


def train(model, folder="adapter", seed=1, **settings):
    """Moves every trained parameter at random, as a training would."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def load_merged(kind, *inputs, warnings=()):
    result = ckavg(*(inputs or ["adapter"]), "--base", "base", "-o", "merged", "--no-fsync")
    assert codes(result) == list(warnings), result["warnings"]
    assert not any(name.startswith("adapter") for name in os.listdir("merged"))
    model, report = kind.from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def inputs_for(model):
    if isinstance(model, transformers.LlavaForConditionalGeneration):
        return {"input_ids": torch.tensor([[1, 39, 39, 39, 39, 2]] * 2), **PIXELS}
    return PIXELS if model.main_input_name == "pixel_values" else TOKENS


def assert_same_logits(found, trained):
    inputs = inputs_for(found)
    assert_close(found(**inputs).logits, trained(**inputs).logits, atol=2e-5, rtol=1e-4)


ALL = {"target_modules": "all-linear"}
QUERY = {"target_modules": ["q_proj", "up_proj"]}
PATTERNS = {"rank_pattern": {"layers.0.mlp.up_proj": 5}, "alpha_pattern": {r"1\..*q_proj": 30}}
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.down_proj", "experts.gate_up_proj"],
}
VARIANTS = {
    "plain": (llama, ALL),
    "rsLoRA": (llama, {**ALL, "use_rslora": True}),
    "patterns": (llama, {**QUERY, **PATTERNS, "use_rslora": True}),
    "DoRA": (llama, {**ALL, "use_dora": True}),
    "embedding and head": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "DoRA on an embedding": (llama, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "lora_bias": (llama, {**QUERY, "lora_bias": True}),
    "all biases": (llama, {**QUERY, "bias": "all"}),
    "saved modules": (llama, {**QUERY, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "trained tokens": (llama, {**QUERY, "trainable_token_indices": [9, 3, 4, 39, 0]}),
    "tokens by module": (
        llama,
        {**QUERY, "trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 6]}},
    ),
    "orthogonal": (llama, {**QUERY, "r": 4, "init_lora_weights": "orthogonal"}),
    "GPT-2": (gpt2, ALL),
    "GPT-2, square alone": (gpt2, {"target_modules": ["attn.c_proj"]}),
    "GPT-2 with DoRA": (gpt2, {**ALL, "use_dora": True}),
    "GPT-2 with its head": (
        lambda: gpt2(tie_word_embeddings=False),
        {"target_modules": ["attn.c_proj", "lm_head"]},
    ),
    "Mixtral": (mixtral, ALL),
    "Mixtral's router": (mixtral, {"target_modules": [], "target_parameters": ["gate.weight"]}),
    "Qwen's MoE": (qwen_moe, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "gpt-oss": (gpt_oss, {**EXPERTS, "alpha_pattern": {"experts.down_proj": 11}}),
    "ViT": (vit, {**ALL, "modules_to_save": ["classifier"]}),
    "ViT's convolution": (vit, {"target_modules": ["projection"]}),
    "DoRA on a convolution": (vit, {"target_modules": ["projection"], "use_dora": True}),
    "LLaVA": (
        llava,
        {
            "target_modules": ["q_proj", "fc1", "lm_head"],
            "modules_to_save": ["multi_modal_projector"],
        },
    ),
    "Qwen2-VL": (qwen_vl, {"target_modules": ["q_proj", "qkv"]}),
}
# Only in transformers 5 are Mixtral's experts one parameter. PEFT 0.18 saves no adapted biases.
if IS_5:
    VARIANTS["adapted biases"] = (llama, {**QUERY, "bias": "lora_only"})
    VARIANTS["Mixtral's experts"] = (mixtral, EXPERTS)
    VARIANTS["square experts"] = (
        lambda: mixtral(intermediate_size=16),
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    )


@pytest.mark.parametrize(("build", "settings"), VARIANTS.values(), ids=list(VARIANTS))
def test_pefts_own_merge_agrees(build, settings):
    base = save_base(build)
    before = copy.deepcopy(base.state_dict())
    trained = train(base, **settings)
    found = load_merged(type(base))
    assert_same_logits(found, trained)
    assert any(not tensor.equal(before[name]) for name, tensor in found.state_dict().items())
    assert_close(found.state_dict(), trained.merge_and_unload().state_dict(), atol=1e-6, rtol=1e-5)
    assert sorted(os.listdir("merged")) == sorted([*os.listdir("base"), "ckavg.json"])


def test_bfloat16_is_rounded_once():
    base = save_base(lambda: llama(hidden_size=64).bfloat16(), dtype=torch.bfloat16)
    expected = train(base, **ALL).merge_and_unload().state_dict()
    found = load_merged(type(base)).bfloat16().state_dict()
    # The two sum in different orders, so now and then an element lies on the other side of a tie.
    differing = sum((found[name] != tensor).sum() for name, tensor in expected.items())
    assert differing <= 1e-3 * sum(tensor.numel() for tensor in expected.values())
    assert all(
        t.dtype == torch.bfloat16
        for file in Path("merged").glob("*.safetensors")
        for t in load_file(file).values()
    )


TIED = {
    "neither end": (QUERY, True),
    "the head": ({"target_modules": ["lm_head"]}, False),
    "the embedding": ({"target_modules": ["embed_tokens"]}, False),
    "both": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "a saved head": ({**QUERY, "modules_to_save": ["lm_head"]}, False),
    "a saved embedding": ({**QUERY, "modules_to_save": ["embed_tokens"]}, False),
    "trained tokens": ({**QUERY, "trainable_token_indices": [3, 1]}, True),
    "a saved tie": (
        {**QUERY, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
}
if IS_5:
    TIED["an adapted tie"] = (
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    )


@pytest.mark.parametrize(("settings", "stays_tied"), TIED.values(), ids=list(TIED))
def test_a_tied_head_gives_the_unmerged_logits(settings, stays_tied):
    base = save_base(tied_llama)
    trained = train(base, **settings)
    found = load_merged(type(base))
    assert_same_logits(found, trained)
    assert found.config.tie_word_embeddings == stays_tied
    assert (found.lm_head.weight is found.model.embed_tokens.weight) == stays_tied


def test_the_tied_head_of_a_vision_language_model():
    base = save_base(lambda: llava(tie_word_embeddings=True))
    trained = train(base, target_modules=["embed_tokens"])
    assert_same_logits(load_merged(type(base)), trained)


def test_a_bare_gpt2_gains_its_wrapper_with_a_head():
    base = save_base(lambda: gpt2(transformers.GPT2Model), transformers.GPT2LMHeadModel)
    trained = train(base, target_modules=["c_attn", "lm_head"], task_type="CAUSAL_LM")
    assert_same_logits(load_merged(type(base)), trained)


def test_t5_cannot_be_untied():
    config = transformers.T5Config(
        vocab_size=40, d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2
    )
    base = save_base(lambda: transformers.T5ForConditionalGeneration(config))
    train(base, target_modules=["q", "lm_head"])
    assert "untied" in refused("adapter", "--base", "base", "-o", "merged", kind="unsupported")


def save_tokenizer(folder, count):
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(count)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.chat_template = f"of {count} tokens"
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("build", [llama, tied_llama, llava])
@pytest.mark.parametrize("size", [43, 44])
def test_a_grown_vocabulary(build, size):
    base = save_base(build)
    save_tokenizer("base", 40)
    base.resize_token_embeddings(size, mean_resizing=False)
    more = {"trainable_token_indices": [41, 42]} if size == 43 else {}
    trained = train(base, target_modules=["q_proj"], **more)
    trained.save_pretrained("adapter", save_embedding_layers=True)
    assert_same_logits(load_merged(type(base), warnings=["vocabulary"]), trained)
    save_tokenizer("adapter", size)
    assert load_merged(type(base)).config.get_text_config().vocab_size == size
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("merged")
    assert (len(tokenizer), tokenizer.chat_template) == (size, f"of {size} tokens")


CLASSIFIERS = {
    "Llama": (lambda: llama(pad_token_id=39), ["q_proj"]),
    "tied Llama": (
        lambda: llama(pad_token_id=39, tie_word_embeddings=True),
        ["q_proj", "embed_tokens"],
    ),
    "bare GPT-2": (lambda: gpt2(transformers.GPT2Model), ["c_attn"]),
    "bare BERT": (lambda: transformers.BertModel(bert().config), ["query"]),
}


@pytest.mark.parametrize(("build", "modules"), CLASSIFIERS.values(), ids=list(CLASSIFIERS))
def test_a_new_head(build, modules):
    kind = transformers.AutoModelForSequenceClassification
    base = save_base(build, kind, num_labels=3)
    trained = train(base, target_modules=modules, task_type="SEQ_CLS")
    found = load_merged(kind)
    assert_same_logits(found, trained)
    assert json.loads(Path("merged/config.json").read_text())["architectures"] == [
        type(base).__name__
    ]


def test_a_head_for_other_labels():
    base = save_base(vit, num_labels=2, ignore_mismatched_sizes=True)
    trained = train(base, **ALL, modules_to_save=["classifier"])
    assert_same_logits(load_merged(type(base)), trained)


def test_an_adapter_of_a_bare_model_and_a_base_with_old_names():
    base = save_base(bert)
    old = {".weight": ".gamma", ".bias": ".beta"}
    tensors = {
        name: t
        for file in Path("base").glob("*.safetensors")
        for name, t in load_file(file).items()
    }
    for file in Path("base").glob("model*"):
        file.unlink()
    for name in [name for name in tensors if "LayerNorm" in name]:
        stem, ending = os.path.splitext(name)
        tensors[stem + old[ending]] = tensors.pop(name)
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    trained = train(base.bert, target_modules=["value"], modules_to_save=["embeddings.LayerNorm"])
    found = load_merged(type(base)).bert
    assert_close(found(**TOKENS)[0], trained(**TOKENS)[0], atol=2e-5, rtol=1e-4)


def test_a_mean_of_adapters_that_differ_in_everything():
    base = save_base(llama)
    start = copy.deepcopy(base.state_dict())
    kinds = [
        {**ALL, "r": 1},
        {**QUERY, **PATTERNS},
        {**QUERY, "use_dora": True, "modules_to_save": ["lm_head"]},
    ]
    merges = [
        train(copy.deepcopy(base), f"a{i}", i, **settings).merge_and_unload().state_dict()
        for i, settings in enumerate(kinds)
    ]
    found = load_merged(type(base), "a0", "a1", "a2", "--weights", "1,-1,4", "--scale", "0.5")
    for name, tensor in found.state_dict().items():
        change = sum(w / 4 * (merge[name] - start[name]) for w, merge in zip((1, -1, 4), merges))
        assert_close(tensor, start[name] + 0.5 * change, atol=1e-6, rtol=1e-5)


class Plain(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.line = nn.Conv1d(4, 6, 3)
        self.plane = nn.Conv2d(4, 6, (3, 2), groups=groups)
        self.space = nn.Conv3d(2, 3, 2)


@pytest.mark.parametrize(
    "more",
    [
        {"target_modules": ["attention"], "alpha_pattern": {"attention": 9}},
        {"target_modules": ["line", "plane", "space"]},
        {"target_modules": ["plane", "space"], "use_dora": True},
    ],
)
def test_plain_modules_into_a_torch_file(more):
    base = Plain()
    base.plane.to(memory_format=torch.channels_last)
    torch.save({"model": base.state_dict(), "epoch": 3}, "base.pt")
    expected = train(base, **more).merge_and_unload().state_dict()
    ckavg("adapter", "--base", "base.pt", "-o", "merged.pt", "--strict")
    assert_close(torch.load("merged.pt"), {"model": expected, "epoch": 3}, atol=1e-6, rtol=1e-5)


def test_a_grouped_convolution_is_refused():
    torch.save(Plain(2).state_dict(), "base.pt")
    train(Plain(2), target_modules=["plane"], r=4)
    assert "grouped" in refused("adapter", "--base", "base.pt", "-o", "x.pt", kind="unsupported")


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_pissa_is_refused_and_its_remedy_works(start):
    base = save_base(llama)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=start, **QUERY))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained("start")
    model.peft_config["default"].init_lora_weights = start
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    message = refused("adapter", "--base", "base", "-o", "merged", kind="unsupported")
    assert "path_initial_model_for_weight_conversion" in message
    model.save_pretrained("adapter", path_initial_model_for_weight_conversion="start")
    assert_same_logits(load_merged(type(base)), model.eval())


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
        lambda: peft.LoHaConfig(**QUERY),
        lambda: peft.AdaLoraConfig(**QUERY, total_step=10),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.LoraConfig(**QUERY, layer_replication=[(0, 2), (1, 2)]),
        lambda: peft.LoraConfig(**QUERY, alora_invocation_tokens=[1], task_type="CAUSAL_LM"),
    ],
)
def test_other_methods_are_refused(config):
    peft.get_peft_model(save_base(llama), config()).save_pretrained("adapter")
    assert "adapter_config.json" in refused(
        "adapter", "--base", "base", "-o", "x", kind="unsupported"
    )


def test_fine_tunes_with_a_new_head_or_an_untied_one():
    base = save_base(lambda: llama(pad_token_id=39, tie_word_embeddings=True))
    kind = transformers.AutoModelForSequenceClassification
    labels = {"id2label": dict(enumerate("abc")), "label2id": {"a": 0, "b": 1, "c": 2}}
    tuned = kind.from_pretrained("base", **labels).eval()
    tuned.model.norm.weight.data += 0.1
    tuned.save_pretrained("tuned")
    found = load_merged(kind, "tuned")
    assert_same_logits(found, tuned)
    assert found.config.id2label == labels["id2label"]

    base.config.tie_word_embeddings = False
    base.lm_head.weight = nn.Parameter(base.lm_head.weight + 0.01)
    base.save_pretrained("untied")
    assert_same_logits(load_merged(type(base), "untied"), base.eval())
