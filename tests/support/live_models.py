"""`average_into` on PEFT's and transformers' models, for each release of those libraries.

The expected logits are those of the saved average, which the library loads afresh.
"""

import copy

import peft
import pytest
import torch
import transformers

import ckavg
import command  # noqa: F401 (points the package at the build)

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
TEXT = {**SIZES, "num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {**SIZES, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
TOKENS = torch.arange(24).view(2, 12)


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, **more))


MODELS = {
    "tied": lambda: llama(tie_word_embeddings=True),
    # With more than ten experts, the order of their names is not that of their numbers.
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**TEXT, num_local_experts=12, num_experts_per_tok=2)
    ),
    "qwen2-moe": lambda: transformers.Qwen2MoeForCausalLM(
        transformers.Qwen2MoeConfig(
            **TEXT, num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8
        )
    ),
    "llava": lambda: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**VISION),
            text_config=transformers.LlamaConfig(**TEXT),
            image_token_index=31,
        )
    ),
    "marian": lambda: transformers.MarianMTModel(
        transformers.MarianConfig(
            vocab_size=32,
            d_model=16,
            encoder_layers=1,
            decoder_layers=1,
            pad_token_id=0,
            encoder_ffn_dim=8,
            decoder_ffn_dim=8,
            decoder_start_token_id=0,
        )
    ),
}

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
    "dora with a saved head": lambda: peft.LoraConfig(
        r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"]
    ),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[1]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def save_a_run(model, **options):
    for step in 10, 20, 30:
        for parameter in model.parameters():
            parameter.data += 0.004 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(f"run/checkpoint-{step}", **options)


def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **more).logits


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_model_takes_its_own_checkpoints(kind, is_wrapped):
    torch.manual_seed(0)
    model = MODELS[kind]()
    save_a_run(model)
    newest = logits(model)
    live = torch.nn.DataParallel(torch.compile(model, backend="eager")) if is_wrapped else model
    ckavg.average_into(live, "run", last=3)
    fresh = type(model).from_pretrained(ckavg.average("run", "average", last=3).output)
    assert torch.equal(logits(model), logits(fresh)) and not torch.equal(logits(model), newest)
    assert all(torch.equal(t, fresh.state_dict()[name]) for name, t in model.state_dict().items())


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("name", ["default", "other"])
def test_a_peft_model_takes_its_own_adapters(kind, name):
    torch.manual_seed(0)
    base = llama()
    model = peft.get_peft_model(copy.deepcopy(base), ADAPTERS[kind](), adapter_name=name)
    save_a_run(model)
    newest = logits(model)
    inputs = [f"run/checkpoint-{step}/{name.replace('default', '')}" for step in (30, 20, 10)]
    ckavg.average_into(torch.compile(model, backend="eager"), inputs)
    fresh = peft.PeftModel.from_pretrained(base, ckavg.average(inputs, "average").output)
    assert torch.equal(logits(model), logits(fresh)) and not torch.equal(logits(model), newest)


def test_an_adapter_that_transformers_added_and_one_merged_into_its_base():
    torch.manual_seed(0)
    model = llama()
    model.save_pretrained("base")
    model.add_adapter(ADAPTERS["lora"]())
    save_a_run(model)
    ckavg.average_into(model, "run", last=3)
    plain = type(model).from_pretrained("base")
    average = ckavg.average("run", "average", last=3).output
    assert torch.equal(
        logits(model), logits(peft.PeftModel.from_pretrained(copy.deepcopy(plain), average))
    )

    with pytest.raises(ckavg.CkavgError, match="are adapters, and the model has none"):
        ckavg.average_into(plain, "run", last=3)
    ckavg.average_into(plain, "run", last=3, base="base")
    merged = ckavg.average("run", "merged", last=3, base="base").output
    assert torch.equal(logits(plain), logits(type(model).from_pretrained(merged)))


def test_an_adapter_that_would_compute_something_else_is_refused():
    def adapted(**more):
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"], **more))

    save_a_run(adapted())
    with pytest.raises(ckavg.CkavgError, match="lora_alpha=8 and the model has 16"):
        ckavg.average_into(adapted(lora_alpha=16), "run", last=2)
    with pytest.raises(ckavg.CkavgError, match="--lora exact"):
        ckavg.average_into(adapted(r=16), "run", last=2, lora="exact")
    merged = adapted()
    merged.merge_adapter()
    with pytest.raises(ckavg.CkavgError, match="unmerge_adapter"):
        ckavg.average_into(merged, "run", last=2)


@pytest.mark.parametrize("kind", ["mixtral", "lora"])
def test_a_search_scores_the_live_model(kind):
    torch.manual_seed(0)
    model = MODELS[kind]() if kind in MODELS else peft.get_peft_model(llama(), ADAPTERS[kind]())
    save_a_run(model)

    def score(candidate):
        return logits(candidate).square().sum()

    result = ckavg.search("run", "best", score=score, model=model, minimize=True)
    assert len({trial.score for trial in result.trials}) == len(result.trials) > 1
    assert score(model) == result.score
