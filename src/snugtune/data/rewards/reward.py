"""A job's reward: a built-in one, or the user's own function, called as TRL calls it."""

import asyncio
import copy
import inspect
import math
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from snugtune.data.packing import Floats
from snugtune.data.prompting import Prompter
from snugtune.data.reading.messages import as_turns
from snugtune.data.records import Record
from snugtune.data.rewards.builtin import BUILT_IN
from snugtune.spec.errors import InputError, RewardError, did_you_mean
from snugtune.spec.user_code import Function, failure_in, file_of, load_function, name_of

# What a job file has in place of a function that was given in Python.
_IN_PYTHON = "python:"
# A job file may be somebody else's, so only what the caller has named is ever loaded.
_NAMED: ContextVar[dict[str, str | Function]] = ContextVar("named_reward")


class Answer(NamedTuple):
    record: Record
    ids: list[int]


@contextmanager
def naming_reward(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Lets the reward among a caller's own options run. It gives the options with that reward as text."""
    given = options.get("reward")
    name = _IN_PYTHON + name_of(given) if callable(given) else given
    token = _NAMED.set({name: given or ""} if isinstance(name, str) else {})
    try:
        yield options if given is None else options | {"reward": name}
    finally:
        _NAMED.reset(token)


def may_run(name: str) -> bool:
    return name in BUILT_IN or name in _NAMED.get({})


class Reward:
    def __init__(self, name: str | None) -> None:
        choices = "exact, number, sql, or your own function as FILE.py:FUNCTION"
        if name is None:
            raise InputError("GRPO needs a reward.", f"Add --reward with {choices}.")
        if name not in BUILT_IN and ":" not in name:
            raise InputError(
                f"There is no reward {name[:60]!r}.", f"{did_you_mean(name, BUILT_IN)}Give {choices}."
            )
        if not may_run(name):
            how = (
                "Give the function again, as reward=."
                if name.startswith(_IN_PYTHON)
                else f"If you trust it, add: --reward {shlex.quote(name)}"
            )
            raise InputError(
                f"The job's reward is the function {name}, and code runs only when you name it yourself.", how
            )
        self.name = name
        self._function: Function | None = None
        if name not in BUILT_IN:
            # Kept, so that a file which loads a model of its own does so once for training and evaluation.
            self._function = _NAMED.get()[name] = load_function(_NAMED.get()[name], "--reward")

    def check(self, records: Sequence[Record]) -> None:
        """So that rows which a built-in reward cannot judge are found before any training."""
        if self._function is None:
            BUILT_IN[self.name].check(records)

    def __call__(self, answers: Sequence[Answer], prompter: Prompter, step: int = 0) -> Floats:
        if self._function is None:
            texts = [prompter.read(each.ids)[1] for each in answers]
            return np.array(BUILT_IN[self.name].scores([each.record for each in answers], texts), float)
        try:
            return self._of_function(answers, prompter, step)
        except (Exception, SystemExit) as error:
            # One call has many rows, so each is tried alone to find the one at fault.
            for answer in answers:
                self._alone(answer, prompter, step)
            raise self._failure(
                error, f"for the {len(answers)} answers that begin at {_place(answers[0])}"
            ) from error

    def _alone(self, answer: Answer, prompter: Prompter, step: int) -> None:
        try:
            self._of_function([answer], prompter, step)
        except (Exception, SystemExit) as error:
            text = prompter.written(answer.ids)[:200]
            raise self._failure(error, f"at {_place(answer)}, for the answer {text!r}") from error

    def _failure(self, error: BaseException, where: str) -> RewardError:
        assert self._function is not None
        what = (
            error.message
            if isinstance(error, RewardError)
            else f"raised {failure_in(error, file_of(self._function))}"
        )
        return RewardError(f"The reward {self.name} {what} {where}.", "Mend the function, or that row.")

    def _of_function(self, answers: Sequence[Answer], prompter: Prompter, step: int) -> Floats:
        function = self._function
        assert function is not None
        arguments = _arguments(answers, prompter, step)
        parameters = inspect.signature(function).parameters
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = function(**arguments)
        if inspect.iscoroutine(result):
            # On a thread, since a notebook's own has a loop running already.
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(asyncio.run, result).result()
        try:
            rewards = [math.nan if each is None else float(each) for each in result]
        except (TypeError, ValueError):
            raise RewardError(
                f"gave {result!r:.60}, and not a list with a number for each completion,"
            ) from None
        if len(rewards) != len(answers):
            raise RewardError(f"gave {len(rewards)} numbers for a list of {len(answers)} completions,")
        for wrong in (each for each in rewards if not math.isfinite(each)):
            raise RewardError(f"gave {'None or NaN' if math.isnan(wrong) else wrong}")
        return np.array(rewards)


def _arguments(answers: Sequence[Answer], prompter: Prompter, step: int) -> dict[str, Any]:
    """Lists with an item for each answer. Prompts and completions are messages where the rows have messages."""
    rows = [copy.deepcopy(each.record.row or {}) for each in answers]
    is_chat = any(map(as_turns, rows[0].values())) or not rows[0]
    asked = [[_plain(turn) for turn in each.record.messages[:-1]] for each in answers]
    texts = [prompter.written(each.ids) for each in answers]
    return {
        **{column: [row.get(column) for row in rows] for row in rows for column in row if column != "prompt"},
        "prompts": asked if is_chat else [turns[-1]["content"] for turns in asked],
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_chat else texts,
        "completion_ids": [list(each.ids) for each in answers],
        "trainer_state": SimpleNamespace(global_step=step),
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }


def _plain(turn: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in turn.items() if key != "weight"}


def _place(answer: Answer) -> str:
    return f"{answer.record.file} line {answer.record.line}"
