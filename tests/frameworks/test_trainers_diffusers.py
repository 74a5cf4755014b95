"""--base against diffusers, which saves the adapters and is the reference for loading them.

The installed diffusers needs transformers 4, so these tests have their own process.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix).parent / "transformers4"))

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from safetensors.torch import save_file
from torch.testing import assert_close

from command import ckavg, refused

Pipeline = diffusers.StableDiffusionPipeline
TARGETS = {"unet": ["to_q", "to_out.0", "conv1", "proj_in"], "text_encoder": ["q_proj", "out_proj"]}
RANKS = {"rank_pattern": {"to_q": 3}, "alpha_pattern": {"conv1": 1, "out_proj": 9}}


@pytest.fixture(autouse=True)
def base(in_scratch_folder):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        sample_size=64,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        norm_num_groups=4,
        attention_head_dim=2,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, vocab_size=40))
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    Pipeline(vae, text, None, unet, scheduler, None, None, None, False).save_pretrained("base")


def load(folder):
    return Pipeline.from_pretrained(folder, tokenizer=None)


def weights_of(pipeline):
    return {part: getattr(pipeline, part).state_dict() for part in (*TARGETS, "vae")}


def trained(targets_by_part=TARGETS, **settings):
    pipeline = load("base")
    for part, targets in targets_by_part.items():
        config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, **settings)
        getattr(pipeline, part).add_adapter(config)
        for parameter in getattr(pipeline, part).parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
    return pipeline


def save(pipeline, folder, with_configs, respell=dict):
    """Saves the adapters as diffusers' training scripts do."""
    layers = {}
    for part in TARGETS:
        model = getattr(pipeline, part)
        layers[f"{part}_lora_layers"] = respell(peft.get_peft_model_state_dict(model))
        if with_configs:
            layers[f"{part}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    Pipeline.save_lora_weights(folder, **layers)


def fused(adapter):
    pipeline = load("base")
    pipeline.load_lora_weights(".", weight_name=adapter)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return weights_of(pipeline)


# diffusers respells only attention's modules, and cannot load a file that mixes the two spellings.
SPELLINGS = [
    (TARGETS, dict),
    ({**TARGETS, "unet": ["to_q", "to_out.0"]}, convert_state_dict_to_diffusers),
]


@pytest.mark.parametrize(("targets", "respell"), SPELLINGS, ids=["peft", "diffusers"])
@pytest.mark.parametrize(
    ("settings", "with_configs"), [({}, False), ({}, True), ({**RANKS, "use_rslora": True}, True)]
)
def test_the_last_checkpoints_of_a_run(targets, respell, settings, with_configs):
    for step in 1, 2, 3:
        save(trained(targets, **settings), f"run/checkpoint-{step}", with_configs, respell)
    ckavg("run", "--last", 2, "--base", "base", "-o", "merged", "--strict")
    a, b = (fused(f"run/checkpoint-{step}/pytorch_lora_weights.safetensors") for step in (2, 3))
    mean = {part: {name: (t + b[part][name]) / 2 for name, t in a[part].items()} for part in a}
    assert_close(weights_of(load("merged")), mean, atol=1e-6, rtol=1e-5)


def test_the_adapter_of_one_model():
    unet = trained(**RANKS).unet
    unet.save_lora_adapter("adapter")
    ckavg("adapter", "--base", "base/unet", "-o", "merged", "--strict")
    unet.fuse_lora()
    unet.unload_lora()
    found = diffusers.UNet2DConditionModel.from_pretrained("merged")
    assert_close(found.state_dict(), unet.state_dict(), atol=1e-6, rtol=1e-5)


def test_ranks_that_differ_need_their_configs():
    save(trained(**RANKS), "adapter", with_configs=False)
    message = refused("adapter", "--base", "base", "-o", "merged", kind="unsupported")
    assert "lora_adapter_metadata" in message


def test_kohyas_spelling_as_diffusers_writes_and_reads_it():
    pipeline, tensors = trained(), {}
    for part in TARGETS:
        own = peft.get_peft_model_state_dict(getattr(pipeline, part))
        tensors |= convert_state_dict_to_kohya({f"{part}.{name}": t for name, t in own.items()})
    tensors |= {name: torch.tensor(5.0) for name in tensors if name.endswith(".alpha")}
    save_file(tensors, "kohya.safetensors")
    ckavg("kohya.safetensors", "--base", "base", "-o", "merged", "--strict")
    assert_close(weights_of(load("merged")), fused("kohya.safetensors"), atol=1e-6, rtol=1e-5)
