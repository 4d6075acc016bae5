"""Uploading an export to the Hugging Face hub."""

import re
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from snugtune.data.trained_rows import TRAINED_ROWS_FILE
from snugtune.inference.export.card import TAG
from snugtune.inference.export.commands import as_argument, shell_line
from snugtune.spec.errors import InputError, SnugtuneError, cause_of
from snugtune.spec.using import USAGE_FILE

# Left from an earlier upload, these would be loaded in place of the new files, or beside them.
_LOADED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|base_)?config\.json"
    r"|(tokenizer|spiece)\.model|chat_template\.(jinja|json)|additional_chat_templates/.*"
)
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx")


class Repository:
    """Made before the export, so that what would stop the upload is found before the work."""

    def __init__(self, name: str, is_public: bool) -> None:
        self._name, self._is_public, token = name, is_public, huggingface_hub.get_token()
        self._hub = huggingface_hub.HfApi(token=token)
        try:
            huggingface_hub.utils.validate_repo_id(name if "/" in name else "")
        except errors.HFValidationError:
            raise InputError(f"--push {name!r} is no name on the hub.", "Give it as USER/NAME.") from None
        if token is None:
            raise InputError(
                "--push needs you to be logged in to the Hugging Face hub.", "Run: hf auth login"
            )
        try:
            self._present_files()
        except InputError:
            raise
        except Exception as error:  # The HTTP library's errors have no base in common with the hub's.
            message = f"The Hugging Face hub cannot be asked about {name} ({cause_of(error)})."
            raise InputError(message, "Check the network, or leave out --push.") from error

    def push(self, files: Mapping[str, Path | bytes], out: Path) -> str:
        """In one commit. `out` is the export, for the advice if this fails. Gives the repository's address."""
        try:
            address = self._hub.create_repo(self._name, private=not self._is_public, exist_ok=True)
            # Asked again, since it may have been made or opened up during the export.
            present = self._present_files()
            stale = [each for each in present if _LOADED.fullmatch(each) and each not in files]
            changes: list[huggingface_hub.CommitOperation] = [
                *(huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()),
                *map(huggingface_hub.CommitOperationDelete, stale if out.is_dir() else ()),
            ]
            self._hub.create_commit(self._name, changes, commit_message="Upload a model tuned with snugtune")
        except InputError as error:
            # `hf upload` would go ahead, even into a repository that has become public.
            raise SnugtuneError(
                f"The export is in {out}, but it was not uploaded. {error.message}", error.fix
            ) from error
        except Exception as error:
            flags = [*["--private"] * (not self._is_public), *["--exclude", TRAINED_ROWS_FILE] * out.is_dir()]
            command = shell_line("hf", "upload", self._name, as_argument(out), *flags)
            raise SnugtuneError(
                f"The export is in {out}, but it was not uploaded ({cause_of(error)}).",
                f"With a token that may write to it, run: {command}",
            ) from error
        return str(address)

    def _present_files(self) -> list[str]:
        """Refuses a repository with some other model, or the other visibility, which creating it again keeps."""
        try:
            info = self._hub.model_info(self._name)
        except errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return []
            if error.response.status_code in (401, 403):
                raise InputError("The Hugging Face hub refuses your token.", "Run: hf auth login") from error
            raise
        if info.private == self._is_public:
            state, flag = ("private", "Leave out") if info.private else ("public", "Add")
            raise InputError(
                f"{self._name} already exists on the hub, and is {state}.",
                f"{flag} --public, give another name, or change its visibility on the hub.",
            )
        names = [each.rfilename for each in info.siblings or ()]
        weights = [each for each in names if each.endswith(_WEIGHT_ENDINGS)]
        if weights and USAGE_FILE not in names and TAG not in (info.tags or ()):
            raise InputError(
                f"{self._name} already holds a model that snugtune did not upload ({weights[0]}).",
                "Give another name, or delete its weights on the hub first.",
            )
        return names


def names_to_publish(draft: Path) -> list[str]:
    """Not the hashes of the trained rows, with which anybody could test a guess at one."""
    files = (path for path in sorted(draft.rglob("*")) if path.is_file() and path.name != TRAINED_ROWS_FILE)
    return [path.relative_to(draft).as_posix() for path in files]
