"""What a run's processes leave for each other in torch's key-value store."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from pydantic import BaseModel

from snugtune.machine.budget import OutOfMemoryError
from snugtune.spec.errors import DoesNotFitError, InputError, OverflowedError, SnugtuneError, StoppedError
from snugtune.spec.results import Event
from snugtune.trainer.loop import UnsoundStepError

# Others wait while the first rank reads the data, plans, downloads or saves. A hang is noticed long before.
LONGEST_WAIT = timedelta(hours=6)
_KINDS = {
    kind.__name__: kind
    for kind in (
        DoesNotFitError,
        InputError,
        OutOfMemoryError,
        OverflowedError,
        StoppedError,
        UnsoundStepError,
    )
}
# The store takes values of up to 8 MiB, and a run's losses can be more.
_PIECE = 2**22
_POLL_SECONDS = 0.05
_JOINS = itertools.count()

Content = TypeVar("Content", bound=BaseModel)


class Meeting:
    def __init__(self, store: Any) -> None:
        self.store = store
        self._events_sent = self._events_taken = 0

    @classmethod
    def join(cls) -> "Meeting":
        """At the address that a launcher left in the environment."""
        store, _, _ = next(dist.rendezvous("env://", timeout=LONGEST_WAIT))
        # A script may train several times, and torchrun may start it again.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_JOINS)}"
        return cls(dist.PrefixStore(f"snugtune-{attempt}", store))

    def leave(self, key: str, content: BaseModel) -> None:
        text = content.model_dump_json().encode()
        starts = range(0, len(text), _PIECE)
        for number, start in enumerate(starts):
            self.store.set(f"{key}/{number}", text[start : start + _PIECE])
        self.store.set(key, str(len(starts)))

    def read(self, key: str, kind: type[Content]) -> Content:
        pieces = (self.store.get(f"{key}/{number}") for number in range(int(self.store.get(key))))
        return kind.model_validate_json(b"".join(pieces))

    def wait_for(self, *choices: list[str]) -> list[str]:
        """Until all the keys of one choice are there, which it gives, or a process has left an error."""
        while (found := next(filter(self.store.check, choices), None)) is None:
            if error := self.error():
                raise error
            time.sleep(_POLL_SECONDS)
        return found

    def send_event(self, event: Event) -> None:
        self.store.set(f"event/{self._events_sent}", event.model_dump_json(exclude_none=True))
        self._events_sent += 1

    def take_events(self) -> Iterator[Event]:
        while self.store.check([key := f"event/{self._events_taken}"]):
            event = Event.model_validate_json(self.store.get(key))
            self.store.delete_key(key)
            self._events_taken += 1
            yield event

    def leave_error(self, error: SnugtuneError) -> None:
        """Only the first stays, since the others follow from it."""
        self.store.compare_set(
            "error", "", json.dumps([type(error).__name__, error.message, error.fix, error.exit_code])
        )

    def error(self) -> SnugtuneError | None:
        if not self.store.check(["error"]):
            return None
        kind, message, fix, exit_code = json.loads(self.store.get("error"))
        error = _KINDS.get(kind, SnugtuneError)(message, fix)
        error.exit_code = exit_code
        return error
