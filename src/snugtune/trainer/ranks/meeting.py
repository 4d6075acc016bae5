"""What a run's processes leave for each other in torch's key-value store."""

import itertools
import json
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from snugtune.spec.errors import InputError, SnugtuneError, StoppedError
from snugtune.spec.results import Event
from snugtune.trainer.budget import OutOfMemoryError
from snugtune.trainer.state import Order, RunState

# Others wait while the first rank reads the data, plans, downloads or saves. A hang is noticed long before.
LONGEST_WAIT = timedelta(hours=6)
_KINDS = {kind.__name__: kind for kind in (InputError, OutOfMemoryError, StoppedError)}
# The store takes values of up to 8 MiB, and a run's losses can be more.
_PIECE = 2**22


class Meeting:
    def __init__(self, store: Any) -> None:
        self.store = store
        self._events_sent = self._events_taken = 0

    @classmethod
    def join(cls) -> "Meeting":
        """At the address that a launcher left in the environment."""
        store, _, _ = next(dist.rendezvous("env://", timeout=LONGEST_WAIT))
        return cls(dist.PrefixStore(f"snugtune-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store))

    def give_order(self, order: Order) -> None:
        self.store.set("order", order.model_dump_json())

    def wait_for_order(self) -> Order:
        return Order.model_validate_json(self.store.get("order"))

    def send_event(self, event: Event) -> None:
        self.store.set(f"event/{self._events_sent}", event.model_dump_json(exclude_none=True))
        self._events_sent += 1

    def take_events(self) -> Iterator[Event]:
        while self.store.check([key := f"event/{self._events_taken}"]):
            event = Event.model_validate_json(self.store.get(key))
            self.store.delete_key(key)
            self._events_taken += 1
            yield event

    def leave_state(self, state: RunState) -> None:
        text = state.model_dump_json()
        for number, start in enumerate(range(0, len(text), _PIECE)):
            self.store.set(f"state/{number}", text[start : start + _PIECE])

    def state(self) -> RunState:
        keys = itertools.takewhile(
            lambda key: self.store.check([key]), map("state/{}".format, itertools.count())
        )
        return RunState.model_validate_json(b"".join(map(self.store.get, keys)))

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
