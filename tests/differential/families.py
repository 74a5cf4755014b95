"""Generates the inputs of the differential test.

A family is a kind of training, such as "a Trainer run that saves PEFT adapters". With a variant
number it determines a pair of runs, "a" and "b", that start from the same weights. The variant
chooses the steps, dtypes, strides, ranks and so on.

In some families run "b" and the oldest checkpoint of run "a" are *foreign*: they spell their
names differently or have other tensors, as a published base does beside its fine-tune. Putting
one foreign checkpoint in run "a" lets the commands that take a single run meet the difference.
"""

import random
import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Callable, Optional

import torch

from containers import FOLDERS, TORCH_FILES, ZERO, Checkpoint, write

RUN_LENGTHS = {"a": 4, "b": 3}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
AVERAGE_PERIOD = 4  # The number of batches between two samples of icefall's running mean.

LLAMA_CONFIG = {
    "model_type": "llama",
    "hidden_size": 4,
    "intermediate_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SMALL_MODEL = {
    EMBEDDING: (7, 4),
    "model.layers.0.self_attn.q_proj.weight": (4, 4),
    "model.layers.0.self_attn.v_proj.weight": (4, 4),
    "model.layers.0.mlp.up_proj.weight": (6, 4),
    "model.norm.weight": (4,),
    HEAD: (7, 4),
}
LLAMA = {
    **SMALL_MODEL,
    "model.layers.0.self_attn.k_proj.weight": (4, 4),
    "model.layers.0.self_attn.o_proj.weight": (4, 4),
    "model.layers.0.mlp.gate_proj.weight": (6, 4),
    "model.layers.0.mlp.down_proj.weight": (4, 6),
    "model.layers.0.input_layernorm.weight": (4,),
    "model.layers.0.post_attention_layernorm.weight": (4,),
}

NUMPY_FLOATS = [torch.float32, torch.float64, torch.float16]
WIDE_FLOATS = [*NUMPY_FLOATS, torch.bfloat16]
ALL_FLOATS = [*WIDE_FLOATS, torch.float8_e4m3fn, torch.float8_e5m2]

# Regular expressions for --include and --exclude. Each list ends with one that matches nothing.
MODEL_PATTERNS = ("q_proj", r"_proj\.weight$", "embed|lm_head", r"^model\.", "head", "norm", "typo")
ADAPTER_PATTERNS = ("q_proj", "[qv]_proj", "up_proj", "_proj", "head", "lora_(A|down)", "typo")

# The argument of --rename that undoes `_respell`.
RESPELLING = r"attention([._])(\w)_=self_attn$1$2_"


def _respell(name):
    return name.replace("self_attn", "attention")


@dataclass(frozen=True)
class Place:
    """Where a checkpoint is in a pair of runs, and the source of its random numbers."""

    variant: str
    run: str
    index: int
    step: int

    @property
    def is_foreign(self):
        return self.run == "b" or (self.index == 0 and self.shared("old start").random() < 0.7)

    def shared(self, topic):
        """A generator that gives the same numbers to every checkpoint of both runs."""
        return random.Random(f"{self.variant} {topic}")

    def of_run(self, topic):
        return self.shared(f"{topic} {self.run}")

    def own(self, topic):
        return self.shared(f"{topic} {self.step}")

    def weights(self, name, shape, dtype=torch.float32):
        """A start that all checkpoints share, plus a change that is large enough to show."""

        def normal(*seed):
            generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
            return torch.randn(64 * 8, generator=generator, dtype=torch.float64)

        values = normal(self.variant, name) + 0.3 * normal(self.variant, name, self.step)
        return values[: torch.Size(shape).numel()].reshape(shape).to(dtype, copy=True)

    def integers(self, name, shape, dtype, low, high):
        own = self.own(name)
        values = [own.randint(low, high) for _ in range(torch.Size(shape).numel())]
        return torch.tensor(values).reshape(shape).to(dtype)


def _with_strides(tensor, rng):
    """The same values, possibly transposed in memory or spread over a larger storage."""
    kind = rng.choice(["dense", "dense", "transposed", "spread"]) if tensor.dim() else "dense"
    if kind == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if kind == "spread":
        wide = torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)
        wide[..., 1] = tensor
        return wide[..., 1]
    return tensor


def _mixed_tensors(place, container, key="model"):
    """A small model with many dtypes, and with ties and strides if the container has them."""
    floats = {"npz": NUMPY_FLOATS}.get(container, ALL_FLOATS if container != "legacy" else None)
    floats = [torch.float32] if container in ZERO else floats or WIDE_FLOATS
    shapes = {**SMALL_MODEL, "model.conv.weight": (2, 3, 2, 2), "model.temperature": ()}
    is_uniform = place.shared("uniform").random() < 0.3
    tensors = {}
    for name, shape in shapes.items():
        dtype = torch.float32 if is_uniform else place.shared(f"dtype {name}").choice(floats)
        if "v_proj" in name and place.shared("mixed dtypes").random() < 0.3:
            dtype = place.own("dtype").choice(floats)
        tensors[name] = place.weights(f"{key} {name}", shape, dtype)
    if place.shared("large").random() < 0.3:  # Beyond the range of float16 and float8.
        tensors["model.conv.bias"] = 1e5 * place.weights(key, (2,))
    if place.shared("nan").random() < 0.15 and place.index == 1:
        tensors["model.temperature"] = torch.tensor(torch.nan).to(tensors["model.temperature"])
    if container in ZERO and place.shared("half buffer").random() < 0.4:
        tensors["model.norm.frequencies"] = place.weights("frequencies", (3,), torch.bfloat16)

    small = place.shared("integers").choice([torch.int8, torch.uint8, torch.int16, torch.int32])
    tensors["model.norm.updates"] = torch.tensor(2**53 + place.step)
    tensors["model.counts"] = place.integers(key, (5,), small, -99 if small.is_signed else 0, 127)
    tensors["model.mask"] = place.integers("mask", (3,), torch.bool, 0, 1)

    if container in (*TORCH_FILES, "npz"):
        tensors = {n: _with_strides(t, place.own(f"strides {n}")) for n, t in tensors.items()}
    tied_runs = place.shared("tie").choice(["", "ab", "ab", "a"])
    if container in TORCH_FILES and place.run in tied_runs:
        tensors[HEAD] = tensors[EMBEDDING]
    return tensors


def _pack(place, container, tensors, **more):
    """Gives a state dict the surroundings that a trainer would save in this container."""
    is_nested = container in (*TORCH_FILES, "dcp")
    key = "model" if is_nested else ""
    checkpoint = Checkpoint(container, {key: tensors}, detected_keys=(key,), **more)
    if container not in ("safetensors", "npz"):
        checkpoint.optimizer = place.weights("moment", (3,))
    if container in FOLDERS and container != "peft":
        checkpoint.pieces = place.own("pieces").randint(1, 3)
    if container in TORCH_FILES:
        checkpoint.scalars = {"step": place.step}
    elif container in ZERO:
        checkpoint.scalars = {"global_steps": place.step}
    elif container in ("hf", "peft"):
        checkpoint.scalars = {"global_step": place.step}
    return checkpoint


def _plain(*containers):
    """Builds a model of many dtypes. Each run uses one of the containers."""

    def build(place):
        container = place.of_run("container").choice(containers)
        config = {"model_type": "toy", "dtype": "float32"} if container == "hf" else None
        checkpoint = _pack(place, container, _mixed_tensors(place, container), config=config)
        if container in TORCH_FILES:
            checkpoint.sets["ema"] = _mixed_tensors(place, container, "ema")
        return checkpoint

    return build


def _pytree(container, place):
    sets = {key: _mixed_tensors(place, container, key) for key in ("params", "ema")}
    checkpoint = replace(_pack(place, container, {}), sets=sets, detected_keys=("params",))
    checkpoint.scalars = {"step": place.step} if container == "flax" else {}
    return checkpoint


def _timm(place):
    """timm's loader prefers the EMA, so ckavg averages both sets without being asked."""
    keys = ("state_dict", "state_dict_ema")
    checkpoint = _pack(place, "zip", {})
    checkpoint.sets = {key: _mixed_tensors(place, "zip", key) for key in keys}
    checkpoint.scalars = {"epoch": place.step, "arch": "toy", "version": 2}
    checkpoint.detected_keys = keys
    return checkpoint


def _icefall(place):
    checkpoint = _pack(place, "zip", _mixed_tensors(place, "zip"))
    means = _mixed_tensors(place, "zip", "model_avg")
    if place.shared("float64").random() < 0.5:  # As icefall's recipes store the running mean.
        wide = {id(t): t.double() if t.is_floating_point() else t for t in means.values()}
        means = {name: wide[id(tensor)] for name, tensor in means.items()}
    checkpoint.sets["model_avg"] = means
    checkpoint.scalars = {
        "batch_idx_train": place.step,
        "average_period": AVERAGE_PERIOD,
        "best_train_loss": 1.0,
        "best_valid_loss": 1.0,
        "sampler": None,
    }
    return checkpoint


def _llama(place):
    """A model that transformers loads. The foreign checkpoints have fewer tokens."""
    dtype = place.shared("dtype").choice([torch.float32, torch.bfloat16, torch.float16])
    growth = place.shared("growth").choice(["none", "more rows", "spare rows"])
    tokens = 5 if place.is_foreign and growth != "none" else 7
    rows = tokens if growth == "more rows" else 8
    shapes = {**LLAMA, EMBEDDING: (rows, 4), HEAD: (rows, 4)}
    tensors = {name: place.weights(name, shape, dtype) for name, shape in shapes.items()}
    head = place.shared("head").choice(["untied", "stored once", "stored twice"])
    if head == "stored twice" and not place.is_foreign:
        tensors[HEAD] = tensors[EMBEDDING].clone()
    elif head != "untied":
        del tensors[HEAD]
    config = {**LLAMA_CONFIG, "vocab_size": rows, "tie_word_embeddings": head != "untied"}
    config["dtype"] = str(dtype).removeprefix("torch.")
    return _pack(place, "hf", tensors, config=config, vocabulary=tokens)


def _fine_tune(place):
    """The foreign checkpoints differ in a prefix, old names, the head or the vocabulary."""
    container = place.shared("container").choice(["zip", "safetensors"])
    differences = place.shared("differences").sample(["prefix", "gamma", "head", "rows"], 2)
    shapes = {name: shape for name, shape in SMALL_MODEL.items() if name != HEAD}
    shapes["model.LayerNorm.weight"] = (4,)
    if "head" in differences:
        shapes["model.pooler.weight" if place.is_foreign else "score_head.weight"] = (2, 4)
    if "rows" in differences and place.is_foreign:
        shapes[EMBEDDING] = (5, 4)
    dtype = place.shared("dtype").choice(WIDE_FLOATS)
    tensors = {name: place.weights(name, shape, dtype) for name, shape in shapes.items()}
    tensors["model.norm.updates"] = torch.tensor(place.step)
    if place.is_foreign and "gamma" in differences:
        tensors["model.LayerNorm.gamma"] = tensors.pop("model.LayerNorm.weight")
    if place.is_foreign and "prefix" in differences:
        prefix = place.shared("prefix").choice(["", "module.model."])
        tensors = {prefix + name.removeprefix("model."): t for name, t in tensors.items()}
    return _pack(place, container, tensors)


def _quantised(place, kinds=("frozen", "frozen", "trained")):
    """One layer is float8 codes with a scale: frozen, trained, or only in the foreign inputs."""
    tensors = {name: place.weights(name, shape) for name, shape in SMALL_MODEL.items()}
    kind = place.shared("kind").choice(kinds)
    if kind != "foreign" or place.is_foreign:
        source = place if kind == "trained" else Place(place.variant, "a", 0, 0)
        name = "model.layers.0.self_attn.q_proj.weight"
        tensors[name] = (50 * source.weights(name, (4, 4))).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = torch.full((1, 1), 0.02)
    return _pack(place, "safetensors", tensors)


def _adapter_settings(place):
    """The generator for ranks and alphas, which are alike everywhere, in a run, or nowhere."""
    return place.shared("spread").choice([place.shared, place.of_run, place.own])("settings")


def _peft(place, spell=str, dtypes=(torch.float32, torch.float32, *WIDE_FLOATS)):
    """An adapter for the model of `_llama`."""
    settings, extras = _adapter_settings(place), place.shared("extras")
    ranks = place.shared("ranks") if extras.random() < 0.5 else settings
    modules = ["model.layers.0." + name for name in ("self_attn.q_proj", "self_attn.v_proj")]
    modules.append(extras.choice(["model.layers.0.mlp.up_proj", "model.embed_tokens"]))
    config = {
        "peft_type": "LORA",
        "r": ranks.randint(1, 3),
        "lora_alpha": settings.choice([1, 2, 8]),
        "use_rslora": settings.random() < 0.3,
        "target_modules": [module.rsplit(".", 1)[1] for module in modules],
        "rank_pattern": {spell("self_attn.v_proj"): 4} if ranks.random() < 0.4 else {},
        "alpha_pattern": {spell(r"0\.self_attn\.q.*"): 3} if settings.random() < 0.4 else {},
    }
    dtype = extras.choice(dtypes)
    tensors = {}
    for module in modules:
        rank = 4 if config["rank_pattern"] and "v_proj" in module else config["r"]
        rows, columns = LLAMA[module + ".weight"]
        shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
        if "embed" in module:
            shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        for factor, shape in shapes.items():
            name = f"base_model.model.{module}.{factor}"
            tensors[spell(name)] = _factor(place, name, shape, dtype)
    whole = extras.choice(["none", "none", "head", "tokens"])
    if whole == "head":
        config["modules_to_save"] = ["lm_head"]
        tensors[f"base_model.model.{HEAD}"] = place.weights(HEAD, LLAMA[HEAD])
    elif whole == "tokens" and "model.embed_tokens" not in modules:
        differ = extras.random() < 0.5 and place.run == "b"
        config["trainable_token_indices"] = [5, 6] if differ else [1, 2]
        name = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
        tensors[name] = place.weights(name, (2, 4))
    return _pack(place, "peft", tensors, config=config)


def _factor(place, name, shape, dtype):
    """Slices one of rank 4, so that adapters of different ranks still look related."""
    full = place.weights(name, [max(size, 7) for size in shape[:2]] + list(shape[2:]))
    factor = full[: shape[0], : shape[1]].contiguous()
    return (factor if dtype.is_floating_point else 10 * factor).to(dtype)


def _kohya(place, spell=str, container="safetensors"):
    """A linear module, a convolution, and a convolution in Tucker form, with their alphas."""
    settings = _adapter_settings(place)
    ranks = place.shared("ranks") if place.shared("same ranks").random() < 0.5 else settings
    dtype = place.shared("dtype").choice(WIDE_FLOATS)
    tensors = {}
    for module in ("self_attn_q_proj", "self_attn_v_proj", "mlp_up_proj"):
        rank = ranks.randint(1, 3)
        shapes = {"down": (rank, 4), "up": (5, rank)}
        if "v_proj" in module:
            shapes = {"down": (rank, 3, 2, 2), "up": (4, rank, 1, 1)}
        elif "up_proj" in module and place.shared("tucker").random() < 0.6:
            shapes = {"down": (rank, 3, 1, 1), "mid": (rank, rank, 2, 2), "up": (4, rank, 1, 1)}
        for factor, shape in shapes.items():
            name = f"lora_unet_{module}.lora_{factor}.weight"
            tensors[spell(name)] = _factor(place, name, shape, dtype)
        alpha = torch.tensor(settings.choice([1, 2, 9]), dtype=dtype)
        tensors[spell(f"lora_unet_{module}.alpha")] = alpha
    return _pack(place, container, tensors)


def _plain_base(*containers):
    """A base for the models of `_plain`."""

    def build(place):
        container = place.shared("base's container").choice(containers)
        config = {"model_type": "toy", "dtype": "float32"} if container == "hf" else None
        return _pack(place, container, _mixed_tensors(place, container), config=config)

    return build


def _llama_base(place):
    """A base for the adapters of `_peft`."""
    dtype = place.shared("base's dtype").choice([torch.float32, torch.bfloat16, torch.float16])
    tensors = {name: place.weights(f"base {name}", shape, dtype) for name, shape in LLAMA.items()}
    config = {**LLAMA_CONFIG, "vocab_size": 7, "tie_word_embeddings": False}
    config["dtype"] = str(dtype).removeprefix("torch.")
    return _pack(place, "hf", tensors, config=config, vocabulary=7)


def _respelt_adapter(build):
    return lambda place: build(place, _respell if place.is_foreign else str)


def _respelt_model(build):
    def build_respelt(place):
        checkpoint = build(place)
        if place.is_foreign:
            for key, tensors in checkpoint.sets.items():
                checkpoint.sets[key] = {_respell(name): t for name, t in tensors.items()}
        return checkpoint

    return build_respelt


@dataclass(frozen=True)
class Family:
    name: str
    build: Callable[[Place], Checkpoint]
    frequency: float = 1
    # Options that these inputs need or suit, and which are therefore drawn more often.
    favours: tuple = ()
    keys: tuple = ("ema",)  # The arguments to try for --key.
    is_nested: bool = False  # Whether the checkpoints have those keys.
    patterns: tuple = MODEL_PATTERNS
    is_folder: bool = False
    file_name: str = ""  # A template for the checkpoints' names, if the container's will not do.
    base: Optional[Callable[[Place], Checkpoint]] = None  # Without one, --base is not drawn.


def _adapter_family(name, build, frequency, *favours, **more):
    return Family(name, build, frequency, ("--lora", *favours), patterns=ADAPTER_PATTERNS, **more)


WITH_EMA = {"keys": ("model", "ema"), "is_nested": True}
WITH_MODEL = {"keys": ("model",), "is_nested": True}
WITH_PARAMS = {"keys": ("params", "ema"), "is_nested": True}
FILE_BASE, FOLDER_BASE = _plain_base("zip", "zip", "safetensors"), _plain_base("hf")
FAMILIES = [
    Family("torch", _plain("zip", "zip", "legacy"), 3, ("--key",), base=FILE_BASE, **WITH_EMA),
    Family("files", _plain("safetensors", "safetensors", "zip"), base=FILE_BASE),
    Family("npz", _plain("npz")),
    Family("folders", _plain("hf"), 1.5, is_folder=True, base=FOLDER_BASE),
    Family("dcp", _plain("dcp"), 0.7, ("--key",), is_folder=True, base=FOLDER_BASE, **WITH_MODEL),
    Family("orbax", partial(_pytree, "orbax"), 1, ("--key",), is_folder=True, **WITH_PARAMS),
    Family("flax", partial(_pytree, "flax"), 0.7, ("--key",), **WITH_PARAMS),
    Family("zero2", _plain("zero2"), is_folder=True),
    Family("zero3", _plain("zero3"), 0.7, is_folder=True),
    Family(
        "timm",
        _timm,
        0.5,
        ("--key",),
        keys=("state_dict", "state_dict_ema"),
        is_nested=True,
        file_name="checkpoint-{step}.pth.tar",
    ),
    Family(
        "icefall",
        _icefall,
        1,
        ("--weighting", "interval"),
        file_name="epoch-{epoch}.pt",
        **WITH_MODEL,
    ),
    Family("llama", _llama, 1.5, ("--align",), is_folder=True),
    Family("fine-tune", _fine_tune, 1.5, ("--align",)),
    Family("respelt", _respelt_model(_plain("zip")), 1, ("--rename",), base=FILE_BASE, **WITH_EMA),
    Family("respelt fine-tune", _respelt_model(_fine_tune), 0.7, ("--rename", "--align")),
    Family("quantised", _quantised, 0.5, ("--align",)),
    Family("quantised base", partial(_quantised, kinds=["foreign"]), 0.3, ("--align",)),
    _adapter_family("peft", _peft, 3, is_folder=True, base=_llama_base),
    _adapter_family("respelt peft", _respelt_adapter(_peft), 1, "--rename", is_folder=True),
    _adapter_family("integer peft", partial(_peft, dtypes=[torch.int8]), 0.3, is_folder=True),
    _adapter_family("kohya", _kohya, 1.5),
    _adapter_family("nested kohya", partial(_kohya, container="zip"), 1, **WITH_MODEL),
    _adapter_family("respelt kohya", _respelt_adapter(_kohya), 0.5, "--rename"),
]

FILE_NAMES = {
    "zip": "step_{step}.pt",
    "legacy": "step_{step}.pt",
    "safetensors": "step_{step}.safetensors",
    "npz": "step_{step}.npz",
    "hf": "checkpoint-{step}",
    "peft": "checkpoint-{step}",
    "dcp": "step-{step}",
    "orbax": "{step}",
    "flax": "checkpoint_{step}",
    "zero2": "global_step{step}",
    "zero3": "global_step{step}",
}


class RunCache:
    """Writes each pair of runs once, below one folder. Draws must not change those files."""

    def __init__(self, folder):
        self._folder = folder
        self._runs = {}
        self._bases = {}

    def runs(self, family, variant):
        """The checkpoints of each run, oldest first, by the run's name."""
        label = f"{family.name.replace(' ', '-')}-{variant}"
        if label not in self._runs:
            self._runs[label] = {run: self._write_run(family, label, run) for run in RUN_LENGTHS}
        return self._runs[label]

    def base(self, family, variant):
        """The model that the family's runs were trained from."""
        label = f"{family.name.replace(' ', '-')}-{variant}"
        if label not in self._bases:
            self._bases[label] = base = family.base(Place(label, "a", 2, 0))
            base.path = self._folder / label / FILE_NAMES[base.container].replace("{step}", "base")
            write(base)
        return self._bases[label]

    def _write_run(self, family, label, run):
        rng, checkpoints, previous = random.Random(f"{label} {run}"), [], 0
        for index in range(RUN_LENGTHS[run]):
            # The spacing is uneven, and only run "b" has odd steps, so no two inputs share one.
            step = previous + 2 * rng.randint(4, 20) + (run == "b" and index == 0)
            checkpoint = family.build(Place(label, run, index, step))
            template = family.file_name or FILE_NAMES[checkpoint.container]
            name = template.format(step=step, epoch=index + 1)
            checkpoint.path = self._folder / label / run / name
            checkpoint.run, checkpoint.step, checkpoint.previous_step = run, step, previous
            write(checkpoint)
            checkpoints.append(checkpoint)
            previous = step
        return checkpoints
