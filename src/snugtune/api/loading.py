"""A model that stays loaded, and the same model as transformers and PEFT load it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any, Self

from snugtune.api.generation import Conversation, OnText, Prompt, as_prompts
from snugtune.data.records import Message
from snugtune.inference.saved import Saved
from snugtune.inference.stock_model import open_stock
from snugtune.models.hub import quiet_libraries
from snugtune.spec.errors import InputError
from snugtune.spec.options import Name, as_name
from snugtune.spec.using import Generation

# A list of prompts is answered in batches of about this many, or of more where they are short.
_SPARE_ROWS = 32


def load(model: Name, **options: Any) -> "LoadedModel":
    """Load a run, a model's folder or a hub model once, to answer many prompts.

    The options are those of `generate`. Those that say how to decode are defaults, which each call may change.
    """
    name = as_name(model)
    conversation = Conversation(name, options, _SPARE_ROWS)
    conversation.load()
    return LoadedModel(name, conversation)


def load_stock(model: Name, **options: Any) -> tuple[Any, Any]:
    """The model and its tokenizer as transformers' own objects: a `PeftModel` after LoRA.

    The options go to `from_pretrained`, such as `dtype` or `device_map`.
    """
    with quiet_libraries():
        return open_stock(Saved.open(as_name(model), revision=options.pop("revision", None)), options)


class _Abandoned(BaseException):
    """Nobody reads the rest of a streamed answer."""


class LoadedModel:
    """What `load` gives. It stands for its run wherever one is asked for."""

    def __init__(self, name: str, conversation: Conversation) -> None:
        self._name, self._conversation = name, conversation
        # The turns of `chat` so far. Clear it to start again.
        self.history: list[Message] = []

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        on_text: OnText | None = None,
        **options: Any,
    ) -> Generation:
        """Answer a prompt, or a list of them in batches, as `snugtune.generate` does."""
        prompts, asked = as_prompts(prompt), self._conversation.with_options(options)
        return asked.answer([asked.turns(each) for each in prompts], on_text)

    def chat(
        self, message: Prompt | list[Message], *, on_text: OnText | None = None, **options: Any
    ) -> Generation:
        """Answer the next message of a conversation. A list of messages takes the place of `history`."""
        asked = self._conversation.with_options(options)
        history = self.history if asked.remembers and not isinstance(message, list) else []
        turns = asked.turns({"messages": message} if isinstance(message, list) else message, history)
        result = asked.answer([turns], on_text)
        self.history = [*turns, {"role": "assistant", "content": result.text}]
        return result

    def stream(self, prompt: Prompt | list[Message], **options: Any) -> Iterator[str]:
        """The pieces of one answer, as they are written. Leaving the loop stops the model."""
        asked, prompts = self._conversation.with_options(options), as_prompts(prompt)
        if len(prompts) != 1:
            raise InputError(
                f"stream takes one prompt, and got {len(prompts):,}.", "For a list, use generate."
            )
        return _streamed(asked, asked.turns(prompts[0]))

    def close(self) -> None:
        """Free its memory. If it is asked again, it is loaded again."""
        self._conversation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __fspath__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"snugtune.load({self._name!r})"


def _streamed(conversation: Conversation, turns: list[Message]) -> Iterator[str]:
    """From a thread, since transformers' `generate`, which some models run under, cannot be paused."""
    pieces, is_abandoned = SimpleQueue[str | None](), Event()

    def check(_: str = "") -> None:
        if is_abandoned.is_set():
            raise _Abandoned

    def put(piece: str) -> None:
        check()
        pieces.put(piece)

    with ThreadPoolExecutor(1, "snugtune-stream") as thread:
        answering = thread.submit(conversation.answer, [turns], put, check)
        answering.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from iter(pieces.get, None)
        finally:
            is_abandoned.set()
        answering.result()
