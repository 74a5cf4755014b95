"""Makes a tiny model of any class in transformers, and trains it in each common way.

A *training* starts from the folder "base", saves its result to a folder, and returns the class that
loads the merged model with the tensors that this model must have. A training returns None if the
architecture has nothing for it to train, or if PEFT does not support the architecture.
"""

import copy
import re

import peft
import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

# The first pattern that matches a config's key gives the largest value that the key may keep.
DEPTHS = {r"(num_|n_)(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": 2}
HEADS = {r"\w*(num|n)_\w*heads?\w*|\w+_heads": 2}
WIDTHS = {
    r"\w*(layers?|blocks|heads?)": 1000,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 3,
    r"num_experts_per_tok|moe_top_?k|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"\w*vocab\w*": 40,
    r"\w*token_(id|index)|(pad|eos|bos|unk|mask)_index": 39,
    r"\w*(intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim)\w*": 48,
    r"\w*head_(dim|size)|d_kv|d_head|kv_channels|\w+_rank": 16,
    r"\w*((hidden|embed|embedding|emb|projection|input|output)_(size|dim)|width)\w*": 32,
    r"d_model|n_embd|dim": 32,
    r"max_\w*positions?\w*|n_positions|n_ctx": 128,
}
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": 40}
MOST_PARAMETERS = 30_000_000
TASKS = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM"]
TASKS += ["SPEECH_SEQ_2_SEQ", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION"]


def class_names():
    """The classes for the common tasks, and the bare class of each type that has none of them."""
    types, names = set(), {}
    for table in [f"MODEL_FOR_{task}" for task in TASKS] + ["MODEL"]:
        for model_type, name in getattr(modeling_auto, table + "_MAPPING_NAMES").items():
            if table != "MODEL" or model_type not in types:
                names[name if isinstance(name, str) else name[0]] = None
            types.add(model_type)
    return list(names)


def _shrink(config, limits):
    for key, value in list(vars(config).items()):
        limit = next((n for pattern, n in limits.items() if re.fullmatch(pattern, key)), None)
        is_list = isinstance(value, (list, tuple))
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value, limits)
        elif type(value) is int and limit is not None and value > limit:
            setattr(config, key, limit)
        elif value is None and key in UNSET:
            setattr(config, key, UNSET[key])
        elif is_list and key.endswith("layer_types") and DEPTHS.keys() <= limits.keys():
            setattr(config, key, [value[0], list(dict.fromkeys(value))[-1]])
        elif is_list and key == "num_heads":
            setattr(config, key, [2] * len(value))
    return config


def _move(parameters, distance):
    for parameter in parameters:
        if parameter.requires_grad and parameter.is_floating_point():
            parameter.data += distance * torch.randn_like(parameter)


def save_base(name, widths=WIDTHS):
    """Saves a tiny model as "base" and returns its class, or None if no shrunken config works."""
    for limits in ({**DEPTHS, **HEADS, **widths}, {**HEADS, **widths}, {**DEPTHS, **widths}):
        try:
            kind = getattr(transformers, name)
            config = _shrink(kind.config_class(), limits)
            with torch.device("meta"):
                if kind(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config)
            _move(model.parameters(), 0.1)
            model.save_pretrained("base")
            kind.from_pretrained("base")
        except Exception:  # Each architecture checks its config with errors of its own.
            continue
        return kind
    return None


def _load(kind, **options):
    """Returns the base, and the names of the tensors that its files do not determine."""
    model, report = kind.from_pretrained("base", output_loading_info=True, **options)
    return model, set(report["missing_keys"])


def _untie(model):
    """Gives each module its own parameters, so that a merge changes only what training changed."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))


def _adapt(model, undetermined, folder, save_embedding_layers="auto", **settings):
    try:
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **settings))
        _move(adapted.parameters(), 0.3)
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
        saved = " ".join(peft.load_peft_weights(folder))
        _untie(adapted)
        tensors = adapted.merge_and_unload().state_dict()
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError):
        return None
    return type(model), {n: t for n, t in tensors.items() if n not in undetermined or n in saved}


def _path_of(model, end):
    """The path of the "input" or "output" embedding, or None if the model has no such layer."""
    try:
        layer = getattr(model, f"get_{end}_embeddings")()
    except (NotImplementedError, AttributeError):
        return None
    is_plain = isinstance(layer, nn.Embedding if end == "input" else nn.Linear)
    return next((name for name, m in model.named_modules() if is_plain and m is layer), None)


def _one_layer(model):
    """A pattern for one linear layer. PEFT demands a layer to adapt beside what it trains whole."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    names += [name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"]
    return re.escape(next((name for name in names if re.search(r"\.\d+\.", name)), "none"))


def all_linear(kind, folder, **more):
    return _adapt(*_load(kind), folder, target_modules="all-linear", **more)


def dora(kind, folder):
    return all_linear(kind, folder, use_dora=True)


def experts(kind, folder):
    model, undetermined = _load(kind)
    stacks = [name for name, p in model.named_parameters() if p.dim() == 3 and "expert" in name]
    targets = sorted({".".join(name.split(".")[-2:]) for name in stacks})
    settings = {"target_modules": [], "target_parameters": targets}
    return _adapt(model, undetermined, folder, **settings) if targets else None


def _on_end(end, settings_for):
    def train(kind, folder):
        model, undetermined = _load(kind)
        path = _path_of(model, end)
        settings = {"target_modules": _one_layer(model), **settings_for(path or "")}
        return _adapt(model, undetermined, folder, **settings) if path else None

    return train


def _adapted(with_tables):
    return lambda path: {"target_modules": re.escape(path), "save_embedding_layers": with_tables}


def grown(kind, folder):
    model, undetermined = _load(kind)
    if not _path_of(model, "input"):
        return None
    try:
        model.resize_token_embeddings(44, mean_resizing=False)
        model.save_pretrained("resized")  # Some models cannot be loaded again after a resize.
        kind.from_pretrained("resized")
    except Exception:  # Each architecture checks its config with errors of its own.
        return None
    return _adapt(model, undetermined, folder, True, target_modules=_one_layer(model))


def classifier(kind, folder):
    names = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if kind.config_class.model_type not in names:
        return None
    model, undetermined = _load(transformers.AutoModelForSequenceClassification, num_labels=5)
    settings = {"target_modules": _one_layer(model), "task_type": "SEQ_CLS"}
    return _adapt(model, undetermined, folder, **settings)


def fine_tune(kind, folder):
    model, undetermined = _load(kind)
    _move(model.parameters(), 0.003)
    model.save_pretrained(folder)
    tensors = kind.from_pretrained(folder).state_dict()
    return kind, {name: tensor for name, tensor in tensors.items() if name not in undetermined}


TRAININGS = {
    "all-linear": all_linear,
    "dora": dora,
    "experts": experts,
    "embedding": _on_end("input", _adapted(with_tables=False)),
    "embedding-with-tables": _on_end("input", _adapted(with_tables=True)),
    "head": _on_end("output", _adapted(with_tables=False)),
    "saved-embedding": _on_end("input", lambda path: {"modules_to_save": [path]}),
    "saved-head": _on_end("output", lambda path: {"modules_to_save": [path]}),
    "tokens": _on_end("input", lambda path: {"trainable_token_indices": [3, 1]}),
    "grown": grown,
    "classifier": classifier,
    "fine-tune": fine_tune,
}


def differing_tensors(kind, folder, expected):
    """The names of the tensors that the model in `folder` does not load as expected."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    found, unused = model.state_dict(), report["unexpected_keys"]
    # A base has tensors of its own that a classifier does not use.
    if unused and kind.from_pretrained("base", output_loading_info=True)[1]["unexpected_keys"]:
        unused = []
    return list(unused) + [
        name
        for name, tensor in expected.items()
        # BERT's head computes with "decoder.bias", and never with the other name of that bias.
        if name.removesuffix("bias") + "decoder.bias" not in expected
        and not (
            found[name].shape == tensor.shape
            and torch.allclose(found[name], tensor, atol=2e-5, rtol=1e-4, equal_nan=True)
        )
    ]
