"""A model's generation config: what a run keeps of it, and transformers' processors for it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from snugtune.models.source import ModelSource
from snugtune.models.t5 import decoder_start_id
from snugtune.spec.errors import InputError

GENERATION_FILE = "generation_config.json"
Settings = Mapping[str, Any]

# What transformers makes processors of, whichever way tokens are then chosen.
_RULES = (
    *(
        "repetition_penalty",
        "encoder_repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
    ),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "min_length"),
    *("min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("remove_invalid_values", "renormalize_logits"),
)
# In transformers' order, each with the value that turns it off.
_WARPERS = {
    "temperature": ("TemperatureLogitsWarper", 1),
    "top_h": ("TopHLogitsWarper", None),
    "top_k": ("TopKLogitsWarper", 0),
    "top_p": ("TopPLogitsWarper", 1),
    "min_p": ("MinPLogitsWarper", 0),
    "typical_p": ("TypicalLogitsWarper", 1),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0),
    "eta_cutoff": ("EtaLogitsWarper", 0),
}
# In training, these move a target's last token to the front, and ignore the start token of their config.
_START_WITH_LAST_LABEL = ("mbart", "plbart")
_NOT_VALID = (ValueError, TypeError, IndexError, KeyError, RuntimeError)


def language_settings(config: Any, target_frame: tuple[list[int], list[int]]) -> dict[str, Any]:
    """What makes a multilingual model answer in the language of these tokens around a target."""
    before, after = target_frame
    start = {"decoder_start_token_id": after[-1]} if config.model_type in _START_WITH_LAST_LABEL else {}
    return start | {"forced_bos_token_id": before[0] if before else None}


def token_settings(config: Any, stop_ids: Sequence[int], settings: Settings) -> dict[str, Any]:
    """The tokens that training starts and ends an answer with."""
    pad_id = getattr(config, "pad_token_id", None)
    start = settings.get("decoder_start_token_id") if config.model_type in _START_WITH_LAST_LABEL else None
    return {
        "eos_token_id": list(stop_ids),
        "pad_token_id": stop_ids[0] if pad_id is None or pad_id < 0 else pad_id,
        "decoder_start_token_id": (start or decoder_start_id(config)) if config.is_encoder_decoder else None,
    }


def write_generation_config(
    settings: Settings, config: Any, stop_ids: Sequence[int], limit: int | None, folder: Path
) -> None:
    """The model's own, with the run's stop tokens and limit."""
    content = {"bos_token_id": getattr(config, "bos_token_id", None), **settings}
    content |= token_settings(config, stop_ids, settings) | {"transformers_version": transformers.__version__}
    content |= {"max_new_tokens": limit, "max_length": None} if limit else {}
    kept = {key: value for key, value in content.items() if value is not None and not key.startswith("_")}
    (folder / GENERATION_FILE).write_text(json.dumps(kept, indent=2, sort_keys=True) + "\n", encoding="utf-8")


class Rules:
    """transformers' processors for one prompt. They see no padding, so no other prompt can change them."""

    def __init__(
        self, model: Any, settings: Settings, stop_ids: Sequence[int], prompt_T: torch.Tensor, limit: int
    ) -> None:
        device, is_seq2seq = prompt_T.device, model.config.is_encoder_decoder
        tokens = token_settings(model.config, stop_ids, settings)
        self._start_T = prompt_T.new_tensor([tokens["decoder_start_token_id"]]) if is_seq2seq else prompt_T
        rules = {key: settings[key] for key in _RULES if settings.get(key) is not None}
        if "min_new_tokens" in rules:
            rules.pop("min_length", None)
        try:
            config = transformers.GenerationConfig(**rules, **tokens, max_length=len(self._start_T) + limit)
            model._prepare_special_tokens(config, True, device)
            self._processors = model._get_logits_processor(
                config, len(self._start_T), encoder_input_ids=prompt_T[None], device=device
            )
        except _NOT_VALID as error:
            raise _not_valid(error) from error

    def apply(self, logits_V: torch.Tensor, answer: Sequence[int]) -> None:
        """In place, for the token after this answer."""
        if self._processors:
            ids_1T = torch.cat([self._start_T, self._start_T.new_tensor(answer)])[None]
            try:
                logits_V.copy_(self._processors(ids_1T, logits_V[None])[0])
            except (ValueError, TypeError, IndexError) as error:
                raise _not_valid(error) from error


def warpers(settings: Settings) -> Any:
    """transformers' processors that shape the distribution for sampling."""
    try:
        return transformers.LogitsProcessorList(
            getattr(transformers, name)(settings[key])
            for key, (name, neutral) in _WARPERS.items()
            if settings.get(key) not in (None, neutral)
        )
    except _NOT_VALID as error:
        raise _not_valid(error) from error


def check_generation_config(source: ModelSource, stop_ids: Sequence[int]) -> None:
    """So that a fault in it shows before training, and not in the evaluation after it."""
    rules = Rules(source.skeleton(), source.generation, stop_ids, torch.zeros(1, dtype=torch.int64), 1)
    rules.apply(torch.zeros(source.facts.vocab_size), [])


def _not_valid(error: Exception) -> InputError:
    return InputError(
        f"The model's {GENERATION_FILE} is not valid: {error}", "Correct or remove that setting."
    )
