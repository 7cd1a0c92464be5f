"""The fine-tuning example, on a tiny generated model and, where transformers is installed, beside torch."""

import itertools
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy

import fad
from fad.examples import finetune, gpt2

pytest.importorskip("tokenizers")
hub = pytest.importorskip("huggingface_hub.constants")
TEXT = pathlib.Path(__file__).parents[2] / "docs" / "getting-started.md"
SHORT = "--max-length", "16", "--sample", "0"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, random, width = tmp_path_factory.mktemp("model"), np.random.default_rng(0), 8
    alphabet = [
        "<|endoftext|>",
        *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]),
    ]  # one for each byte
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: k for k, token in enumerate(alphabet)}, "merges": []}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": width, "n_positions": 32, "vocab_size": 257}
    config = {"model_type": "gpt2", "layer_norm_epsilon": 1e-5, "eos_token_id": 0, "bos_token_id": 0, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"wte.weight": (257, width), "wpe.weight": (32, width)}
    layers = {
        "h.0.ln_1": [1],
        "h.0.ln_2": [1],
        "ln_f": [1],
        "h.0.attn.c_attn": [1, 3],
        "h.0.attn.c_proj": [1, 1],
    }
    for name, factors in (layers | {"h.0.mlp.c_fc": [1, 4], "h.0.mlp.c_proj": [4, 1]}).items():
        shapes |= {f"{name}.weight": np.multiply(factors, width), f"{name}.bias": factors[-1] * width}
    tensors = {
        f"transformer.{name}": random.normal(0, 0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def run(*arguments):
    return finetune.finetune(finetune.parse([str(argument) for argument in arguments]))


def test_every_token_is_predicted_once():
    tokens, labels = finetune.padded(finetune.cut([[1, 2, 3, 4], [5]], end=9, length=3), 3)
    assert tokens.tolist() == [[9, 1, 2], [3, 4, 0], [9, 5, 0]]
    assert labels.tolist() == [[1, 2, 3], [4, 9, -100], [5, 9, -100]]


def test_it_learns_and_resumes_bit_for_bit(tiny, tmp_path, capsys):
    common = TEXT, "--model", tiny, "--lora", 0, "--lr", 0.03, *SHORT
    whole = run(*common, "--steps", 30)
    assert np.mean(whole.losses[-5:]) < np.mean(whole.losses[:5]) - 1
    common += "--checkpoint", tmp_path / "run"
    run(*common, "--steps", 7)
    resumed = run(*common, "--steps", 30, "--sample", 5, "--prompt", "Once")
    np.testing.assert_equal(fad.tree.leaves(resumed), fad.tree.leaves(whole))
    said = capsys.readouterr().out
    assert "after 7 steps" in said and "Before:\nOnce" in said and "After:\nOnce" in said
    with pytest.raises(SystemExit, match="with --seed 0, not 1"):
        run(*common, "--seed", 1)


def test_mistakes_get_a_message(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "blank").write_text("\n \r\n")
    (tmp_path / "wide").write_text("text", encoding="utf-16")
    for arguments, words in [
        ([tmp_path / "absent"], "absent cannot be read"),
        ([tmp_path], "cannot be read"),
        ([tmp_path / "blank"], "is empty"),
        ([tmp_path / "wide"], "not UTF-8"),
        ([TEXT], "(?s)could not be fetched.*the network"),
        ([TEXT, "--model", tmp_path], "has no config.json"),
        ([TEXT, "--model", tiny], "takes 32 tokens at most"),
        ([TEXT, "--model", tiny, *SHORT, "--checkpoint", tmp_path / "wide"], "not a safetensors file"),
    ]:
        with pytest.raises(SystemExit, match=words):
            finetune.main([str(argument) for argument in arguments])


@pytest.mark.parametrize("rank", [8, 0])
@pytest.mark.parametrize(
    "name", ["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive)]
)
def test_logits_are_transformers_and_20_steps_are_torchs(name, rank, tiny):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = str(tiny) if name == "tiny" else name
    options = finetune.parse([str(TEXT), "--model", name, "--lora", str(rank), "--steps", "20", *SHORT])
    losses = finetune.finetune(options).losses

    weights, config, tokenizer = gpt2.load(name)
    paragraphs = [tokenizer.encode(text).ids for text in finetune.read_paragraphs(TEXT)]
    data = list(itertools.islice(finetune.batches(finetune.cut(paragraphs, config.end, 16), options, 0), 40))
    logits = fad.jit(gpt2.logits)(weights, config, data[0][0])
    adapters = gpt2.adapters(weights, config, rank or 1, fad.random.fold_in(fad.random.key(0), 1))
    del weights
    model = transformers.GPT2LMHeadModel.from_pretrained(name).eval().requires_grad_(not rank)
    gaps = [np.abs(model(torch.tensor(data[0][0])).logits.detach().numpy() - logits).max()]

    trained = [] if rank else list(model.parameters())
    for layer, block in enumerate(model.transformer.h if rank else ()):
        down, up = (
            torch.tensor(adapters[f"h.{layer}.attn.c_attn.{x}"], requires_grad=True) for x in ("down", "up")
        )
        block.attn.c_attn.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down @ up)
        trained += down, up
    groups = [
        {"params": [p for p in trained if p.ndim == n], "weight_decay": d} for n, d in ((1, 0), (2, 0.01))
    ]
    opt = torch.optim.AdamW(groups, options.lr, fused=True)
    for step, own in enumerate(losses):
        tokens, labels = (
            torch.tensor(np.concatenate(x)) for x in zip(*data[2 * step : 2 * step + 2], strict=True)
        )
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        opt.step()
        opt.zero_grad()
        gaps.append(abs(loss.item() - own))
    print(f"the logits differ by {gaps[0]:.1e}, and the losses by {max(gaps[1:]):.1e}")
    assert max(gaps) < 1e-3
