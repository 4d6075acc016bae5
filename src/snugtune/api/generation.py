"""Generating with a run's model, or with any other."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np

from snugtune.data.packing import Ints
from snugtune.data.prompting import filled_prompt
from snugtune.data.reading.limits import BadRow
from snugtune.data.reading.tally import check_text
from snugtune.data.records import Message
from snugtune.data.tokens.templates import set_template_arguments
from snugtune.inference.generation.held import HeldToLabels
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import deployment_of
from snugtune.inference.serving.resident import TURN, Resident
from snugtune.machine import heap
from snugtune.models.hub import quiet_libraries
from snugtune.monitor.peak import own_peak
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options, as_name, given_among
from snugtune.spec.using import Decoding, Generation

Prompt = str | Mapping[str, Any]
OnText = Callable[[str], None]

# These may change from one answer to the next, with the model still loaded.
_OF_AN_ANSWER = (*Decoding.model_fields, "system")
_OPTIONS = (*_OF_AN_ANSWER, "tokenizer", "revision", "template_arg", "quantize", "memory", "ram", "set")


def generate(
    model: Name,
    prompt: Prompt | Sequence[Prompt] | None = None,
    *,
    on_text: OnText | None = None,
    **options: Any,
) -> Generation:
    """Answer a prompt, or a list of them in batches. `model` is a run folder, a model's folder or a hub name.

    A prompt is text, the fields of the run's template as a dict, or `{"messages": [...]}`. `on_text` gets each
    new piece of a single prompt's answer.
    """
    prompts = as_prompts(prompt)
    with Conversation(model, options) as conversation:
        return conversation.answer([conversation.turns(each) for each in prompts], on_text)


def as_prompts(given: Any) -> list[Any]:
    """A list of messages, each with its role, is one prompt."""
    if given is None:
        raise InputError(
            "There is no prompt.",
            'Give a text or a list of them, as in snugtune.generate(run, "Hello"). For a chat, use '
            "snugtune.load(run).chat. For a model that takes token ids, use snugtune.load_stock(run).",
        )
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    prompts = list(given)
    are_messages = all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in prompts)
    if prompts and are_messages:
        return [{"messages": prompts}]
    return [{"messages": each} if isinstance(each, list) else each for each in prompts]


class Conversation:
    """Keeps the model loaded from one prompt to the next."""

    def __init__(
        self, model: Name, options: dict[str, Any], spare_rows: int = 0, say: OnText | None = None
    ) -> None:
        """`spare_rows` and `say` are as for `Resident`."""
        given, self._is_ongoing = Options("generate", options, _OPTIONS), spare_rows > 0
        machine, _, job = given.take(Machine), given.take(Decoding), given.take(Job, model="-")
        with quiet_libraries():
            saved = Saved.open(as_name(model), revision=job.revision)
            self.saved = saved = replace(saved, tokenizer_name=job.tokenizer)
            set_template_arguments(saved.prompter.encoder.tokenizer, job.template_arg)
            labels = saved.usage.labels
            self._labels = HeldToLabels(labels, saved.prompter, saved.stop_ids) if labels else None
            self._settle({key: value for key, value in given.given.items() if key in _OF_AN_ANSWER})
            deployment = deployment_of(saved, machine, may_split=True)
        self._resident = Resident(saved, deployment, job.quantize, spare_rows, say)

    def _settle(self, options: dict[str, Any]) -> None:
        decoding = Options("generate", options, _OF_AN_ANSWER).take(Decoding)
        self._options, self._system = options, options.get("system")
        if self._system and not self.saved.usage.is_chat:
            raise InputError(
                f"--system does not apply: {self.saved.name} is not a chat model, and only continues text.",
                "Leave it out.",
            )
        self._held = self._labels if decoding.hold_to_labels else None
        limit = decoding.max_new_tokens or (self._held.limit if self._held else self.saved.answer_limit)
        self._decoding = decoding.model_copy(update={"max_new_tokens": limit})

    def with_options(self, options: dict[str, Any]) -> Self:
        """The same loaded model, decoded in another way."""
        for key in options.keys() & set(_OPTIONS) - set(_OF_AN_ANSWER):
            raise InputError(
                f"{key} cannot be changed once the model is loaded.", "Give it to snugtune.load."
            )
        changed = copy.copy(self)
        changed._settle(self._options | given_among(options))
        return changed

    @property
    def remembers(self) -> bool:
        """Whether a chat keeps its history. A model that was tuned on single rows has never seen an earlier turn."""
        usage, is_tuned = self.saved.usage, self.saved.run is not None
        return usage.is_chat and usage.prompt is None and (is_tuned or not self.saved.source.is_seq2seq)

    def load(self) -> None:
        """Now, and not at the first prompt."""
        with TURN, quiet_libraries(), self._resident.serving(self._demand([1])):
            pass

    def close(self) -> None:
        self._resident.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def turns(self, prompt: Prompt, history: Sequence[Message] = ()) -> list[Message]:
        """The conversation that asks this."""
        if isinstance(prompt, Mapping) and isinstance(prompt.get("messages"), list):
            asked = prompt["messages"]
        elif isinstance(prompt, str | Mapping):
            asked = [{"role": "user", "content": filled_prompt(self.saved.usage.prompt, prompt)}]
        else:
            raise InputError(
                f"A prompt is of the type {type(prompt).__name__}.", "Give text, or a dict of fields."
            )
        if not asked or not all(
            isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str)
            for each in asked
        ):
            raise InputError(
                "Each of a prompt's messages needs a role and text as its content.", "Mend the prompt."
            )
        if not any(each["content"].strip() for each in asked):
            raise InputError("The prompt is empty.", "Give some text.")
        if self._system:
            history = [
                {"role": "system", "content": self._system},
                *(each for each in history if each["role"] != "system"),
            ]
        return [*history, *asked]

    def answer(
        self,
        conversations: Sequence[list[Message]],
        on_text: OnText | None = None,
        on_reasoning: OnText | None = None,
    ) -> Generation:
        if not conversations:
            raise InputError(
                "There is no prompt.", "Give one after the model, or a prompt on each line of a pipe."
            )
        with TURN, own_peak(), quiet_libraries(), ExitStack() as stack:
            prompts = [self._ids(messages) for messages in conversations]
            generator, read_peak = stack.enter_context(
                self._resident.serving(self._demand(map(len, prompts)))
            )
            told = ["", ""]

            def tell(*texts: str) -> None:
                for side, (text, listener) in enumerate(zip(texts, (on_reasoning, on_text), strict=True)):
                    if listener and len(prompts) == 1 and text != told[side] and text.startswith(told[side]):
                        listener(text[len(told[side]) :])
                        told[side] = text

            def on_token(ids: list[int]) -> None:
                # A character's bytes may be in several tokens, and spaces may belong to the template's ending.
                tell(*(text.rstrip("\ufffd").rstrip() for text in self._read(prompts[0], ids)))

            found: dict[int, list[int]] = {}
            for batch in generator.answers(
                prompts, self._decoding, on_token if on_text else None, self._held
            ):
                found |= batch
                heap.release()
            reasoning, texts = zip(
                *(self._read(prompt, found[number]) for number, prompt in enumerate(prompts)), strict=True
            )
            tell(reasoning[0], texts[0])
            peak_bytes = read_peak()
        most = self._decoding.max_new_tokens or 0
        hit_limit = sum(generator.was_cut(prompts[number], ids, most) for number, ids in found.items())
        return Generation(
            text="\n".join(texts),
            texts=texts,
            reasoning=reasoning,
            hit_limit=hit_limit,
            peak_bytes=peak_bytes,
            findings=generator.findings,
        )

    def _ids(self, messages: list[Message]) -> Ints:
        saved, facts = self.saved, self.saved.source.facts
        try:
            for message in messages:
                check_text(message["content"])
        except BadRow as error:
            raise InputError(f"The prompt cannot be used: {error}.", "Give it as UTF-8 text.") from None
        if saved.usage.is_chat:
            ids = saved.prompter.prompt_ids(messages)
        else:
            ids = saved.prompter.opening_ids("".join(message["content"] for message in messages))
        first = int(messages[0]["role"] == "system")
        most = (facts.max_positions or 2**62) - (
            0 if facts.is_seq2seq else self._decoding.max_new_tokens or 0
        )
        if self._is_ongoing and len(ids) > most and len(messages) > first + 2:
            # A chat forgets its oldest exchange.
            return self._ids(messages[:first] + messages[first + 2 :])
        if facts.positions_are_learned and (
            facts.room_to_answer(len(ids)) < 1 or len(ids) > (facts.max_positions or 0)
        ):
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and this model has only {facts.max_positions:,} positions.",
                "Shorten it.",
            )
        return np.array(ids, np.int64)

    def _read(self, prompt: Ints, ids: list[int]) -> tuple[str, str]:
        """The reasoning and the answer."""
        prompter = self.saved.prompter
        return (
            prompter.read(ids)
            if self.saved.usage.is_chat
            else ("", prompter.continuation_text(prompt.tolist(), ids))
        )

    def _demand(self, lengths: Iterable[int]) -> Demand:
        decoding, nothing_scored = self._decoding, np.zeros((0, 3), np.int64)
        limit = min(decoding.max_new_tokens or 1, self.saved.source.facts.room_to_answer(0))
        return Demand(
            nothing_scored, np.array(list(lengths)), limit, decoding.beams, bool(decoding.temperature)
        )
