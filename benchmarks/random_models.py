"""Models of any shape with random weights, and a tokenizer and data to go with them. Nothing is downloaded."""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer

_SYLLABLES = [first + second for first in "bdfgklmnprst" for second in "aeiou"]
_WORDS = [first + second for first in _SYLLABLES[:8] for second in _SYLLABLES]
_OFFSETS = 2**16


def write_random_model(folder: Path, config: Any) -> int:
    """A shard for each tensor, so that writing needs no more memory than training. Gives the bytes written."""
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in kind.from_config(config).named_parameters()}
    config.save_pretrained(folder)
    # Drawing every weight would take minutes, so each is a window on one draw.
    size = max(shape.numel() for shape in shapes.values()) + _OFFSETS
    noise, offsets = torch.randn(size, generator=torch.Generator().manual_seed(0)), random.Random(0)
    for name, shape in shapes.items():
        # T5 does not scale its attention scores.
        scale = shape[-1] ** -0.5 * (config.d_kv**-0.5 if name.endswith(".q.weight") else 1)
        window = noise[offsets.randrange(_OFFSETS) :][: shape.numel()].view(shape)
        weight = torch.ones(shape) if len(shape) == 1 else window * scale
        save_file({name: weight.to(config.dtype)}, folder / f"{name}.safetensors", {"format": "pt"})
    written = sum(shape.numel() for shape in shapes.values()) * config.dtype.itemsize
    index = {
        "metadata": {"total_size": written},
        "weight_map": {name: f"{name}.safetensors" for name in shapes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return written


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Each word of `write_rows` is one token, if there is room. Padding is 0 and the end is 1."""
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(
        [" ".join(_WORDS)], vocabulary, min_frequency=1, special_tokens=["<pad>", "</s>"], show_progress=False
    )
    core = Tokenizer.from_str(learner.to_str())
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(folder)


def write_rows(path: Path, count: int, longest: int) -> Path:
    """Prompts and answers of uneven lengths. Some words are far commoner than others, so the loss can fall."""
    chance, shares = random.Random(0), [1 / rank for rank in range(1, len(_WORDS) + 1)]

    def text(most: int) -> str:
        return " ".join(chance.choices(_WORDS, shares, k=chance.randint(1 + most // 12, most)))

    rows = ({"prompt": text(longest), "completion": text(longest // 3)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
