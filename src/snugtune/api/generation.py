"""Generating with a run's model, or with any other."""

import os
from collections.abc import Callable, Mapping, Sequence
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
from snugtune.inference.generation.generate import Generator
from snugtune.inference.generation.held import HeldToLabels
from snugtune.inference.saved import Saved
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.loaded import PlannedModel, deployment_of, free_memory
from snugtune.machine import heap
from snugtune.models.hub import quiet_libraries
from snugtune.monitor.peak import own_peak
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.machine import Machine
from snugtune.spec.options import Name, Options
from snugtune.spec.using import Decoding, Generation

Prompt = str | Mapping[str, Any]
OnText = Callable[[str], None]

_OPTIONS = (
    *Decoding.model_fields,
    "system",
    "tokenizer",
    "revision",
    "template_arg",
    "quantize",
    "memory",
    "ram",
    "set",
)
# In a chat, the model is planned for prompts this long, and planned again when one is longer.
_CHAT_PROMPT_TOKENS = 512


def generate(
    model: Name, prompt: Prompt | Sequence[Prompt], *, on_text: OnText | None = None, **options: Any
) -> Generation:
    """Answer a prompt, or a list of them in batches. `model` is a run folder, a model's folder or a hub name.

    A prompt is text, the fields of the run's template as a dict, or `{"messages": [...]}`. `on_text` gets each
    new piece of a single prompt's answer.
    """
    prompts = [prompt] if isinstance(prompt, str | Mapping) else list(prompt)
    with Conversation(model, options) as conversation:
        return conversation.answer([conversation.turns(each) for each in prompts], on_text)


class Conversation:
    """Keeps the model loaded from one prompt to the next."""

    def __init__(
        self, model: Name, options: dict[str, Any], is_ongoing: bool = False, say: OnText | None = None
    ) -> None:
        """`say` hears when the model is loaded, and how."""
        self._say = say
        given = Options("generate", options, _OPTIONS)
        machine, decoding, self._job = (
            given.take(Machine),
            given.take(Decoding),
            given.take(Job, model="-"),
        )
        self._system, self._is_ongoing = given.given.get("system"), is_ongoing
        with quiet_libraries():
            self.saved = replace(
                Saved.open(os.fspath(model), revision=self._job.revision), tokenizer_name=self._job.tokenizer
            )
            set_template_arguments(self.saved.prompter.encoder.tokenizer, self._job.template_arg)
            if self._system and not self.saved.usage.is_chat:
                raise InputError(f"--system does not apply: {model} continues a text.", "Leave it out.")
            saved, labels = self.saved, self.saved.usage.labels * decoding.hold_to_labels
            self._held = HeldToLabels(labels, saved.prompter, saved.stop_ids) if labels else None
            limit = decoding.max_new_tokens or (self._held.limit if self._held else saved.answer_limit)
            self._decoding = decoding.model_copy(update={"max_new_tokens": limit})
            self._deployment = deployment_of(self.saved, machine, may_split=True)
        self._stack = ExitStack()
        self._generator: Generator | None = None
        self._planned_tokens = 0
        self._peak_bytes: Callable[[], int] = int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        was_loaded, self._generator = self._generator is not None, None
        self._stack.__exit__(*error)
        if was_loaded:
            free_memory()

    def turns(self, prompt: Prompt, history: Sequence[Message] = ()) -> list[Message]:
        """The conversation that asks this."""
        if isinstance(prompt, Mapping) and isinstance(prompt.get("messages"), list):
            asked = prompt["messages"]
        elif isinstance(prompt, str | Mapping):
            asked = [{"role": "user", "content": filled_prompt(self.saved.usage.prompt, prompt)}]
        else:
            raise InputError(f"A prompt is a {type(prompt).__name__}.", "Give text, or a dict of fields.")
        if not asked or not all(
            isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str)
            for each in asked
        ):
            raise InputError(
                "Each of a prompt's messages needs a role and text as its content.", "Mend the prompt."
            )
        if not any(each["content"].strip() for each in asked):
            raise InputError("The prompt is empty.", "Give some text.")
        opening = [{"role": "system", "content": self._system}] if self._system and not history else []
        return [*opening, *history, *asked]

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
        with own_peak(), quiet_libraries():
            prompts = [self._ids(messages) for messages in conversations]
            generator, told = self._loaded_for(prompts), ["", ""]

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
            peak_bytes = self._peak_bytes()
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

    def _loaded_for(self, prompts: list[Ints]) -> Generator:
        lengths = np.array([len(prompt) for prompt in prompts])
        if self._generator is None or lengths.max() > self._planned_tokens:
            self.__exit__(None, None, None)
            planned = (
                self._planned(np.maximum(2 * lengths, _CHAT_PROMPT_TOKENS)) if self._is_ongoing else None
            )
            if planned is None or not planned.serving.fits:
                planned = self._planned(lengths).fitting("--max-new-tokens or --beams")
            if self._say:
                self._say(planned.description())
            self._generator = self._stack.enter_context(planned.loaded())
            self._peak_bytes = planned.peak_bytes
            planned.switch_on(self._generator)
        return self._generator

    def _planned(self, lengths: Ints) -> PlannedModel:
        decoding, self._planned_tokens = self._decoding, int(lengths.max())
        limit = min(decoding.max_new_tokens or 1, self.saved.source.facts.room_to_answer(0))
        demand = Demand(
            np.zeros((0, 3), np.int64), lengths, limit, decoding.beams, bool(decoding.temperature)
        )
        return PlannedModel.plan(self.saved, demand, self._deployment, self._job.quantize)
