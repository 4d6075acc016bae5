"""A GGUF export from start to end. All is made in a draft folder, and only a proven file leaves it."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

from snugtune.data.trained_rows import TrainedRows
from snugtune.inference.export import commands
from snugtune.inference.export.files import MergedModel
from snugtune.inference.export.folder import draft_beside
from snugtune.inference.export.gguf import converting, needs
from snugtune.inference.export.gguf.llama_cpp import LlamaCpp
from snugtune.inference.export.gguf.prompts import choose_prompts
from snugtune.inference.export.gguf.proof import Proof
from snugtune.inference.export.modelfile import differing_prompts, modelfile
from snugtune.inference.export.tokenizer_files import TEMPLATE_FILE
from snugtune.inference.saved import Saved
from snugtune.inference.serving.loaded import free_memory
from snugtune.inference.serving.planning import Deployment
from snugtune.spec.disk import require_disk
from snugtune.spec.errors import InputError
from snugtune.spec.findings import Finding, Severity
from snugtune.spec.results import Emit
from snugtune.spec.shipping import UNQUANTIZED, Shipping

_DEFAULT_PROMPTS = 20
# For the tokenizer, twice, and the logs.
_SPARE_BYTES = 2**26
# Rounding to 16 bits changes an answer only at a near tie, so fewer than this agree only for a reason.
_FEWEST_SAME_UNQUANTIZED, _FEWEST_SAME_STOPS, _MOST_ADDED_LOSS = 0.8, 0.8, 0.1
# For an encoder-decoder, of which llama.cpp tells no loss.
_MOST_LOST_CHRF = 10


class GgufExport:
    """Making one refuses all that can be refused before the work."""

    def __init__(
        self,
        saved: Saved,
        trained: TrainedRows,
        out: Path,
        asked: Shipping,
        deployment: Deployment,
        emit: Emit,
    ) -> None:
        self._saved, self._out, self._asked, self._deployment, self._emit = (
            saved,
            out,
            asked,
            deployment,
            emit,
        )
        self._quant, self._llama_cpp = asked.quant or "f16", LlamaCpp(asked.llama_cpp, emit)
        self._is_quantized = self._quant not in UNQUANTIZED and not asked.adapter_only
        self._is_proven = asked.prompts != 0
        self._prompts = choose_prompts(saved, trained, asked.prompts or _DEFAULT_PROMPTS)
        self._findings = needs.check_characters(saved, self._prompts * self._is_proven)
        self._modelfile_text = modelfile(saved, out.name) if asked.ollama else None
        self.modelfile = self._free_beside("Modelfile", f"{out.stem}.Modelfile") if asked.ollama else None
        template = commands.template_beside(saved, out, asked.adapter_only)
        self.template = template and self._free_beside(template.name)
        self._merged = MergedModel(saved, asked.dtype, deployment, with_adapter=not asked.adapter_only)
        self._require_disk()
        needs.require_memory_to_convert(saved, deployment)
        needs.require_convertible(saved, self._llama_cpp, asked.adapter_only)
        self._program = self._llama_cpp.program(commands.program_for(saved)) if self._is_proven else None
        if self._is_quantized:
            self._llama_cpp.program("llama-quantize")
        # Fetching may have taken the room.
        self._require_disk()

    def write(self) -> dict[str, Any]:
        """Gives fields of `Export`."""
        out, saved = self._out, self._saved
        with draft_beside(out) as (draft, place):
            files = self._convert(draft)
            made = files[-1]
            measured = self._prove(files, draft) if self._is_proven else {}
            if self.template:
                place(draft / TEMPLATE_FILE, self.template)
            if self.modelfile and self._modelfile_text:
                (draft / "Modelfile").write_text(self._modelfile_text, encoding="utf-8", newline="\n")
                place(draft / "Modelfile", self.modelfile)
                self._check_modelfile()
            place(made, out)
        return measured | {
            "dtype": self._merged.dtype,
            "quant": self._quant,
            "bytes": out.stat().st_size,
            "modelfile": self.modelfile and str(self.modelfile),
            "serve": commands.for_gguf(saved, out, self._asked.adapter_only, self._program),
            "peak_bytes": self._llama_cpp.peak_bytes,
            "findings": tuple(self._findings),
        }

    def _free_beside(self, *names: str) -> Path:
        paths = [self._out.with_name(name) for name in names]
        for path in (path for path in paths if not os.path.lexists(path)):
            return path
        raise InputError(f"{paths[-1]} already exists.", "Remove it, or give another --out.")

    def _require_disk(self) -> None:
        """The merged weights and their conversion are there together. The first go before quantizing."""
        numbers = sum(math.prod(each.shape) for each in self._merged.tensors.values())
        needed = self._merged.bytes + numbers * (4 if self._quant == "f32" else 2)
        needed *= self._is_proven or not self._asked.adapter_only
        fix = "Free some space, or give --out on another disk."
        require_disk(
            self._out, needed + _SPARE_BYTES, "With the merged weights that it is made from, the GGUF", fix
        )

    def _convert(self, draft: Path) -> list[Path]:
        """The model, and then the adapter if that is what is exported."""
        saved, is_adapter, llama_cpp = self._saved, self._asked.adapter_only, self._llama_cpp
        folder, whole, final = draft / "model", draft / "whole.gguf", draft / "final.gguf"
        folder.mkdir()
        self._merged.write_settings(folder)
        converting.adapt_to_converter(saved, folder)
        if is_adapter:
            self._say("Converting the adapter")
            converting.convert_adapter(llama_cpp, saved, folder, self._quant, final)
            if self.template:
                shutil.copyfile(folder / TEMPLATE_FILE, draft / TEMPLATE_FILE)
            if not self._is_proven:
                return [final]
        self._say("Merging" if saved.adapter and not is_adapter else "Copying the weights")
        self._merged.write_weights(folder)
        free_memory()
        self._say(
            "Converting the base model, to run the adapter on it" if is_adapter else "Converting to GGUF"
        )
        kind = self._quant if self._quant in UNQUANTIZED and not is_adapter else "f16"
        converting.convert(llama_cpp, saved, folder, kind, self._out.stem, whole)
        shutil.rmtree(folder)
        if not self._is_quantized:
            return [whole, final] if is_adapter else [whole]
        self._say(f"Quantizing to {self._quant}")
        converting.quantize(llama_cpp, whole, self._quant, final)
        whole.unlink()
        return [final]

    def _prove(self, files: list[Path], draft: Path) -> dict[str, Any]:
        saved, size = self._saved, sum(each.stat().st_size for each in files)
        proof = Proof(saved, self._prompts, self._deployment)
        proof.slots = min(proof.slots, needs.slots_that_fit(saved, self._deployment, size, proof.tokens))
        if not (proof.model.serving.fits and proof.slots):
            message = "The GGUF could not be compared with the run, since the model does not fit in memory."
            self._note("export-unchecked", "warning", message, "Raise --memory.")
            return {}
        if not self._prompts[0].where:
            message = (
                "The rows that the model was trained on are not at hand, so general prompts were compared."
            )
            self._note("gguf-general-prompts", "note", message, "Try some of your own prompts too.")
        stage = f"Comparing with the run on {len(self._prompts)} prompts. --prompts N asks for fewer."
        self._emit("stage", phase="checking", stage=stage)
        # llama.cpp splits an adapter's path at commas, so the draft's own names are all that it gets.
        flags = [
            word for flag, file in zip(("-m", "--lora"), files, strict=False) for word in (flag, file.name)
        ]
        measured = proof.compare(self._llama_cpp, flags, draft)
        self._judge(measured)
        return measured

    def _judge(self, measured: dict[str, Any]) -> None:
        cost, faults = measured["held_out"], []
        if not self._is_quantized and measured["same_answers"] < _FEWEST_SAME_UNQUANTIZED:
            faults.append(f"only {measured['same_answers']:.0%} of its answers are the run's")
        if measured["same_stops"] < _FEWEST_SAME_STOPS:
            faults.append(f"only {measured['same_stops']:.0%} of its answers stop as the run's do")
        if cost and cost.run.loss is not None and cost.gguf.loss > cost.run.loss + _MOST_ADDED_LOSS:
            faults.append(
                f"its held-out loss is {cost.gguf.loss:.3f}, where the run's is {cost.run.loss:.3f}"
            )
        if cost and cost.run.loss is None and (cost.run.chrf or 0) > (cost.gguf.chrf or 0) + _MOST_LOST_CHRF:
            faults.append(
                f"its held-out chrF is {cost.gguf.chrf:.1f}, where the run's is {cost.run.chrf:.1f}"
            )
        if faults:
            fix = (
                "Try a --quant with more bits, such as q8_0."
                if self._is_quantized
                else "Try --quant f32. If that differs too, llama.cpp computes this model otherwise."
            )
            self._note(
                "gguf-differs", "warning", f"The GGUF differs from the run: {', and '.join(faults)}.", fix
            )

    def _check_modelfile(self) -> None:
        if (
            self._saved.request
            and self._saved.usage.is_chat
            and not any(each.where for each in self._prompts)
        ):
            message = "The run's rows are not at hand, so the Modelfile may lack their system prompt."
            self._note(
                "ollama-prompts-differ", "warning", message, "If they had one, add it there as SYSTEM."
            )
        if count := differing_prompts(self._saved, self._prompts):
            message = (
                f"Ollama's template words {count} of {len(self._prompts)} prompts otherwise than the run's. "
                "It leaves out tools, and does not trim or rewrite a turn."
            )
            self._note(
                "ollama-prompts-differ", "warning", message, "llama-server runs the template as it is."
            )

    def _say(self, stage: str) -> None:
        self._emit("stage", phase="saving", stage=stage)

    def _note(self, code: str, severity: Severity, message: str, fix: str) -> None:
        self._findings.append(Finding(code=code, severity=severity, message=message, fix=fix))
