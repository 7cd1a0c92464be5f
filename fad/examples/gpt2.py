"""GPT-2 in NumPy, with low-rank adapters, and its files from the Hugging Face hub or a folder."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fad
from fad import nn

Weights = dict[str, Any]  # by the names that transformers gives them
FILES = "config.json", "model.safetensors", "tokenizer.json"
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class ModelError(Exception):
    """The model cannot be had, or is not one that this module runs."""


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    eps: float
    end: int  # the token that ends a text


def _dense(weights: Weights, name: str, x: Any) -> Any:
    y = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
    return y + x @ weights[f"{name}.down"] @ weights[f"{name}.up"] if f"{name}.up" in weights else y


def _norm(weights: Weights, name: str, x: Any, config: Config) -> Any:
    return nn.layer_norm(x, x.shape[-1], weights[f"{name}.weight"], weights[f"{name}.bias"], config.eps)


def features(weights: Weights, config: Config, tokens: Any) -> Any:
    """The last layer's output for tokens of shape (batch, length)."""
    batch, length = tokens.shape
    x = nn.embedding(tokens, weights["wte.weight"]) + weights["wpe.weight"][:length]
    for layer in range(config.layers):
        name = f"h.{layer}"
        mixed = _dense(weights, f"{name}.attn.c_attn", _norm(weights, f"{name}.ln_1", x, config))
        q, k, v = mixed.reshape(batch, length, 3, config.heads, -1).transpose(2, 0, 3, 1, 4)
        seen = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + _dense(weights, f"{name}.attn.c_proj", seen.transpose(0, 2, 1, 3).reshape(x.shape))
        wide = _dense(weights, f"{name}.mlp.c_fc", _norm(weights, f"{name}.ln_2", x, config))
        x = x + _dense(weights, f"{name}.mlp.c_proj", nn.gelu(wide, "tanh"))
    return _norm(weights, "ln_f", x, config)


def logits(weights: Weights, config: Config, tokens: Any) -> Any:
    return nn.linear(features(weights, config, tokens), weights["wte.weight"])


def adapters(weights: Weights, config: Config, rank: int, key: np.ndarray) -> Weights:
    """LoRA's two thin matrices for each layer's queries, keys and values. They start by changing nothing."""
    found = {}
    for layer, own in enumerate(fad.random.split(key, config.layers)):
        name = f"h.{layer}.attn.c_attn"
        inputs, outputs = weights[f"{name}.weight"].shape
        bound = 1 / math.sqrt(inputs)
        found[f"{name}.down"] = fad.random.uniform(own, (inputs, rank), np.float32, -bound, bound)
        found[f"{name}.up"] = np.zeros((rank, outputs), np.float32)
    return found


def _folder(model: str) -> Path:
    if os.path.isdir(model):
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(FILES)))
    except Exception as error:  # the hub's client and its HTTP library have no base class in common
        raise ModelError(
            f"{model} is not a folder, and could not be fetched from the Hugging Face hub:\n{error}\n"
            f"Check the name and the network, or pass --model a folder that holds {', '.join(FILES)}."
        ) from None


def load(model: str) -> tuple[Weights, Config, Any]:
    """The weights in float32, the configuration and the tokenizer, from a folder or by a name on the hub."""
    from tokenizers import Tokenizer

    folder = _folder(model)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ModelError(f"{model} has no {' and no '.join(missing)}.")
    try:
        given = json.loads((folder / "config.json").read_bytes())
        if odd := [
            f"{key} {given[key]!r}" for key, value in _ASSUMED.items() if given.get(key, value) != value
        ]:
            raise ModelError(f"{model} has {odd[0]}, but this example runs only plain GPT-2 models.")
        config = Config(given["n_layer"], given["n_head"], given["layer_norm_epsilon"], given["eos_token_id"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if not hasattr(tokenizer, "encode"):  # from tokenizers 1.0 on
            tokenizer = tokenizer.compile()
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises Exception itself
        raise ModelError(f"the configuration or the tokenizer of {model} cannot be read: {error!r}") from None
    tensors = {
        name.removeprefix("transformer."): x for name, x in fad.load(folder / "model.safetensors").items()
    }
    parts = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    layers = [f"h.{layer}.{part}" for layer in range(config.layers) for part in parts]
    names = [
        "wte.weight",
        "wpe.weight",
        *(f"{x}.{kind}" for x in (*layers, "ln_f") for kind in ("weight", "bias")),
    ]
    if missing := [name for name in names if name not in tensors]:
        raise ModelError(f"the weights of {model} lack {missing[0]}.")
    return {name: tensors[name].astype(np.float32, copy=False) for name in names}, config, tokenizer
