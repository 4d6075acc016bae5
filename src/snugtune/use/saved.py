"""What RUN or MODEL names: a run folder, an adapter or a whole model, with what is known of how to use it."""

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
from snugtune.models.adapter import CONFIG_FILE, SavedAdapter
from snugtune.models.checkpoint import Checkpoint
from snugtune.models.hub import fetch
from snugtune.models.source import ModelSource
from snugtune.models.weights import Weights, fingerprint
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.request import Request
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

    @classmethod
    def open(cls, name: str, needs_run: bool = False) -> "Saved":
        path = Path(name)
        is_runs_model = path.absolute().name == "model" and (path.absolute().parent / "job.yaml").is_file()
        run = path if (path / "job.yaml").is_file() else path.absolute().parent if is_runs_model else None
        if run is None and needs_run:
            what = "is not a run folder: it has no job.yaml" if path.exists() else "does not exist"
            raise InputError(f"{name} {what}.", "Give the folder that `snugtune train` wrote.")
        if run is not None:
            name = str(run / "model")
            if not (run / "model").is_dir():
                raise InputError(
                    f"The run {run} is unfinished: it has no folder `model`.",
                    f"Wait for it to end. If it was stopped, run: snugtune train {run} --resume",
                )
        request = Request.of(run / "job.yaml", {}) if run else None
        is_adapter = request.job.method == "lora" if request else fetch(name, CONFIG_FILE) is not None
        return cls(name, SavedAdapter.open(name) if is_adapter else None, run, request)

    @property
    def base_name(self) -> str:
        return self.adapter.base if self.adapter else self.request.job.model if self.request else self.name

    @cached_property
    def source(self) -> ModelSource:
        """Whose files are loaded to run this model."""
        return self.base_source if self.adapter else ModelSource.open(Job(model=self.name, dropout=0))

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
        try:
            source = ModelSource.open(Job(model=self.base_name, dropout=0, rope_scaling=scaling))
            checkpoint = Checkpoint(source.name)
        except InputError as error:
            raise InputError(f"The base model of {self.name} is missing. {error.message}", fix) from error
        if self.usage.base_fingerprint not in (None, fingerprint(checkpoint)):
            raise InputError(
                f"The base model {source.name} has changed since {self.name} was trained on it.", fix
            )
        if self.adapter:
            self.adapter.layers(source.skeleton())
        return source

    @cached_property
    def new_rows(self) -> dict[int, Any]:
        return self.adapter.new_rows(Weights(self.source)) if self.adapter else {}

    def base(self) -> "Saved":
        """The base model alone, to be run as this one is."""
        base = replace(self, name=self.base_name, adapter=None)
        vars(base).update(
            source=self.base_source, usage=self.usage, prompter=self.prompter, stop_ids=self.stop_ids
        )
        return base

    @cached_property
    def usage(self) -> Usage:
        if path := fetch(self.name, USAGE_FILE):
            try:
                return Usage.model_validate_json(path.read_bytes())
            except (OSError, ValidationError) as error:
                raise InputError(
                    f"{path} is damaged, or was written by a newer snugtune.",
                    "Upgrade snugtune, or delete that file.",
                ) from error
        if self.request is None:
            return Usage(
                is_chat=self.source.is_seq2seq or bool(self.prompter.encoder.tokenizer.chat_template)
            )
        job, setup = self.request.job, self.request.earlier_setup
        form = PromptForm(template=job.prompt) if job.prompt else None
        return Usage(quantize=setup.quantize if setup else "none", prompt=form)

    @property
    def tokenizer_home(self) -> str:
        has_own = self.adapter is None or self.run or fetch(self.name, "tokenizer_config.json")
        return self.tokenizer_name or (self.name if has_own else self.base_name)

    def with_tokenizer(self, tokenizer: Any) -> "Saved":
        """For a caller that has the saved tokenizer in memory already."""
        vars(self)["prompter"] = Prompter(tokenizer, is_seq2seq=self.source.is_seq2seq)
        return self

    @cached_property
    def prompter(self) -> Prompter:
        tokenizer, facts = load_tokenizer(Job(model=self.tokenizer_home)), self.source.facts
        check_vocabulary(tokenizer, facts)
        ensure_end_token(tokenizer, facts)
        return Prompter(tokenizer, is_seq2seq=facts.is_seq2seq)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        encoder, facts = self.prompter.encoder, self.source.facts
        end_id = end_of_answer(encoder, facts) if self.usage.is_chat else encoder.tokenizer.eos_token_id
        return stop_ids(encoder, facts, end_id)

    @cached_property
    def answer_limit(self) -> int:
        """From the answers that it was trained on."""
        limit = self._json(fetch(self.name, "generation_config.json")).get("max_new_tokens")
        if isinstance(limit, int) and 0 < limit <= 2**20:
            return limit
        return (self.request and self.request.job.max_target_length) or _DEFAULT_LIMIT

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty if the run was stopped after saving its model."""
        return self._json(self.run and self.run / "summary.json")

    @staticmethod
    def _json(path: Path | None) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError, RecursionError):
            return {}
        return content if isinstance(content, dict) else {}
