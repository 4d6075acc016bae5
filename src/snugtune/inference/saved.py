"""What RUN or MODEL names: a run folder, an adapter or a whole model, with what is known of how to use it."""

import contextlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from snugtune.data.prepare import end_of_answer
from snugtune.data.prompting import Prompter
from snugtune.data.tokenizer import check_vocabulary, ensure_end_token, load_tokenizer
from snugtune.data.tokens.stopping import stop_ids
from snugtune.models.adapter import SavedAdapter
from snugtune.models.adapter_config import CONFIG_FILE
from snugtune.models.generation_config import GENERATION_FILE
from snugtune.models.source import ModelSource, read_json, token_ids
from snugtune.models.weights.checkpoint import is_downloaded
from snugtune.models.weights.identity import sampled_fingerprint, what_changed
from snugtune.models.weights.named import Weights
from snugtune.spec.errors import InputError
from snugtune.spec.hub import cached_commits, fetch, resolve_commit
from snugtune.spec.job import Job
from snugtune.spec.request import Request
from snugtune.spec.results import Evaluation
from snugtune.spec.sweep import refuse_sweep_folder
from snugtune.spec.using import USAGE_FILE, PromptForm, Usage

_DEFAULT_LIMIT = 256


@dataclass(frozen=True)
class Saved:
    # A folder or a hub name, which holds the adapter or else the whole model.
    name: str
    adapter: SavedAdapter | None
    run: Path | None = None
    request: Request | None = None
    tokenizer_name: str | None = None
    # Where `name` is on the hub.
    commit: str | None = None
    # The base model as the user names it, over what the files say.
    given_base: str | None = None
    given_revision: str | None = None
    # False for a caller that reads no weights.
    checks_base: bool = True

    @classmethod
    def open(cls, name: str, needs_base: bool = False, revision: str | None = None) -> "Saved":
        """`revision` is that of `name` if it is on the hub, and else that of an adapter's base."""
        refuse_sweep_folder(path := Path(name))
        is_runs_model = path.absolute().name == "model" and (path.absolute().parent / "job.yaml").is_file()
        run = path if (path / "job.yaml").is_file() else path.absolute().parent if is_runs_model else None
        if needs_base and run is None and not (path / CONFIG_FILE).is_file():
            what = f"is not a run folder or an adapter: it has no job.yaml and no {CONFIG_FILE}"
            raise InputError(
                f"{name} {what if path.exists() else 'does not exist'}.",
                "Give a folder that `snugtune train` or PEFT wrote.",
            )
        if run is not None:
            name = str(run / "model")
            if not (run / "model").is_dir():
                raise InputError(
                    f"The run {run} is unfinished: it has no folder `model`.",
                    f"Wait for it to end. If it was stopped, run: snugtune train {run} --resume",
                )
        request = Request.of(run / "job.yaml", {}) if run else None
        of_base = revision if Path(name, CONFIG_FILE).is_file() else None
        commit = resolve_commit(name, None if of_base else revision)
        is_adapter = request.job.method == "lora" if request else fetch(name, CONFIG_FILE, commit) is not None
        adapter = SavedAdapter.open(name, commit) if is_adapter else None
        return cls(name, adapter, run, request, commit=commit, given_revision=of_base)

    @property
    def base_name(self) -> str:
        if self.adapter is None:
            return self.request.job.model if self.request else self.name
        if name := self.given_base or self.adapter.config.base_model_name_or_path:
            return name
        raise InputError(
            f"The adapter in {self.name} does not name its base model.",
            f"Write it into {CONFIG_FILE} as base_model_name_or_path.",
        )

    @property
    def _base_revision(self) -> str | None:
        if self.given_revision or Path(self.base_name).is_dir():
            return self.given_revision
        if self.adapter is None:
            return self.request.job.revision if self.request else self.commit
        is_recorded_base = self.base_name == self.adapter.config.base_model_name_or_path
        return self.adapter.config.revision if is_recorded_base else None

    @cached_property
    def source(self) -> ModelSource:
        """Whose files are loaded to run this model."""
        if self.adapter:
            return self.adapter.over(self.base_source)
        return ModelSource.open(Job(model=self.name, revision=self.commit, dropout=0))

    @cached_property
    def base_source(self) -> ModelSource:
        """Checked to be the model that the run started from."""
        where = (
            f"{CONFIG_FILE} (base_model_name_or_path) in {self.name}"
            if self.adapter
            else "the run's job.yaml"
        )
        fix = f"Put the original back, or write where it now is into {where}."
        scaling = self.request.job.rope_scaling if self.request else None
        job = Job(model=self.base_name, revision=self._base_revision, dropout=0, rope_scaling=scaling)
        usage = self._recorded_usage if self.checks_base else None
        try:
            if usage and usage.base_fingerprint and (cached := _cached_base(job, usage)):
                return cached
            source = ModelSource.open(job)
            change = usage and _change(usage, source)
        except InputError as error:
            fix = (
                fix if Path(job.model).exists() or Path(job.model).is_absolute() else f"{error.fix} Or: {fix}"
            )
            raise InputError(f"The base model of {self.name} is missing. {error.message}", fix) from error
        if change:
            raise InputError(
                f"The base model {source.name} has changed since {self.name} was trained on it: {change}.",
                fix,
            )
        return source

    @cached_property
    def new_rows(self) -> dict[int, Any]:
        return self.adapter.new_rows(Weights(self.source)) if self.adapter else {}

    def base(self) -> "Saved":
        """The base model alone, to be run as this one is."""
        return self._run_alike(replace(self, name=self.base_name, adapter=None), self.base_source)

    def start(self) -> "Saved | None":
        """After training on feedback from an earlier adapter, that is the reference, and so what to compare with."""
        job = self.request and self.request.job
        if not job or job.is_supervised or not job.adapter or not Path(job.adapter, CONFIG_FILE).is_file():
            return None
        adapter = SavedAdapter.open(job.adapter)
        return self._run_alike(
            replace(self, name=job.adapter, adapter=adapter), adapter.over(self.base_source)
        )

    def _run_alike(self, other: "Saved", source: ModelSource) -> "Saved":
        alike = {name: getattr(self, name) for name in ("usage", "prompter", "stop_ids", "generation")}
        vars(other).update(alike, source=source)
        return other

    def file(self, name: str) -> Path | None:
        return fetch(self.name, name, self.commit)

    @cached_property
    def _recorded_usage(self) -> Usage | None:
        path = self.file(USAGE_FILE)
        try:
            return Usage.model_validate_json(path.read_bytes()) if path else None
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{path} is damaged, or was written by a newer snugtune.",
                "Upgrade snugtune, or delete that file.",
            ) from error

    @cached_property
    def usage(self) -> Usage:
        if self._recorded_usage:
            return self._recorded_usage
        if self.request is None:
            return Usage(
                is_chat=self.source.is_seq2seq or bool(self.prompter.encoder.tokenizer.chat_template)
            )
        job, setup = self.request.job, self.request.earlier_setup
        form = PromptForm(template=job.prompt) if job.prompt else None
        return Usage(quantize=setup.quantize if setup else "none", prompt=form)

    @property
    def tokenizer_home(self) -> str:
        has_own = self.adapter is None or self.run or self.file("tokenizer_config.json")
        return self.tokenizer_name or (self.name if has_own else self.base_name)

    def with_tokenizer(self, tokenizer: Any) -> "Saved":
        """For a caller that has the saved tokenizer in memory already."""
        vars(self)["prompter"] = Prompter(tokenizer, is_seq2seq=self.source.is_seq2seq)
        return self

    @cached_property
    def prompter(self) -> Prompter:
        home, facts = self.tokenizer_home, self.source.facts
        commit = {self.source.name: self.source.commit, self.name: self.commit}.get(home)
        tokenizer = load_tokenizer(Job(model=home, revision=commit))
        check_vocabulary(tokenizer, facts)
        ensure_end_token(tokenizer, facts)
        return Prompter(tokenizer, is_seq2seq=facts.is_seq2seq)

    @cached_property
    def generation(self) -> dict[str, Any]:
        """Its generation config. A run of format 1 has only its stop tokens and limit there."""
        path = self.file(GENERATION_FILE) if self.adapter else None
        if path is None:
            return self.source.generation
        return read_json(path) if self._is_current else self.source.generation | read_json(path)

    @property
    def _is_current(self) -> bool:
        return self._recorded_usage is not None and self._recorded_usage.format_version > 1

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        if self._is_current and (recorded := token_ids(self.generation.get("eos_token_id"))):
            return recorded
        encoder, facts = self.prompter.encoder, self.source.facts
        end_id = end_of_answer(encoder, facts) if self.usage.is_chat else encoder.tokenizer.eos_token_id
        return stop_ids(encoder, facts, end_id)

    @cached_property
    def answer_limit(self) -> int:
        """From the answers that it was trained on."""
        exported = self._recorded_usage and self._recorded_usage.answer_limit
        limit = exported or self.generation.get("max_new_tokens")
        if isinstance(limit, int) and 0 < limit <= 2**20:
            return limit
        return (self.request and self.request.job.max_target_length) or _DEFAULT_LIMIT

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty if the run was stopped after saving its model."""
        return self._json(self.run and self.run / "summary.json")

    @cached_property
    def finding_codes(self) -> set[str | None]:
        return {each.get("code") for each in self.summary.get("findings") or () if isinstance(each, dict)}

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """The one that ended the run."""
        try:
            return Evaluation.model_validate(self.summary.get("eval"))
        except ValidationError:
            return None

    @staticmethod
    def _json(path: Path | None) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError, RecursionError):
            return {}
        return content if isinstance(content, dict) else {}


def _change(usage: Usage, source: ModelSource) -> str | None:
    if usage.base:
        return what_changed(usage.base, source)
    is_same = usage.base_fingerprint is None or usage.base_fingerprint == sampled_fingerprint(
        source.checkpoint()
    )
    return None if is_same else "its weights differ"


def _cached_base(job: Job, usage: Usage) -> ModelSource | None:
    """A run of format 1 names no commit, but the cache may still have the one that it was trained on."""
    for commit in () if job.revision or Path(job.model).is_dir() else cached_commits(job.model):
        if is_downloaded(job.model, commit):
            with contextlib.suppress(InputError):
                source = ModelSource.open(job.model_copy(update={"revision": commit}))
                if _change(usage, source) is None:
                    return source
    return None
