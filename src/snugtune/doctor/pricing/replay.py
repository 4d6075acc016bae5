"""A script's settings as a problem and a setup, and what the planner predicts for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from snugtune.data.packing import Ints
from snugtune.doctor.case import Case
from snugtune.doctor.emitting.job import job_of
from snugtune.doctor.pricing.adjustments import adjusted
from snugtune.doctor.pricing.kernels import Choice, choose_kernel
from snugtune.doctor.pricing.workload import ScriptWorkload
from snugtune.doctor.script import Script
from snugtune.planner.cost.estimate import Estimate
from snugtune.planner.cost.pricing import Pricer
from snugtune.planner.defaults import with_model_defaults
from snugtune.planner.planning import plan_of
from snugtune.planner.problem import Problem
from snugtune.spec.plan import Plan
from snugtune.spec.setup import BITSANDBYTES_FORMATS, Dtype, OptimizerName, Setup

# Other people's data loaders, logging and library versions are not traced.
_TIME_SPREAD = 2.0
_DOUBT = 0.15


@dataclass(frozen=True)
class Replay:
    case: Case
    # snugtune's own problem for the job, which has the model, the machine and the examples.
    base: Problem
    limits: Ints | None
    # A skeleton of the model.
    model: Any
    # From the data, a flag or the script, and not from a default.
    is_length_known: bool

    @property
    def script(self) -> Script:
        return self.case.script

    @property
    def memory_bytes(self) -> int:
        return self._pricer.problem.hardware.memory_bytes

    @property
    def is_reproduced(self) -> bool:
        """Whether the stock path has this kind of adapter and of optimizer, and not just one like it."""
        is_lora = self.script.adapter in (None, "LoraConfig") and not self.script.dora
        return is_lora and self.script.optimizer.removeprefix("paged_").startswith(("adamw", "adafactor"))

    @property
    def best_dtype(self) -> Dtype:
        """For this model on this machine."""
        if self.case.capability is None:
            return "fp32"
        return "bf16" if self.case.capability >= 8 else "fp32" if self.case.is_t5 else "fp16"

    def changed(self, **settings: Any) -> "Replay":
        return replace(self, case=replace(self.case, script=replace(self.script, **settings)))

    @cached_property
    def rough(self) -> Estimate:
        return self._adjusted(self._pricer.rough(self._traced))

    @cached_property
    def exact(self) -> Estimate:
        """Tracing every layer takes long, and on a card it is worth that only where the fit is in doubt."""
        if not self.base.is_cpu and abs(self.rough.peak_bytes / self.memory_bytes - 1) > _DOUBT:
            return self.rough
        return self._adjusted(self._pricer.exact(self._traced))

    def _adjusted(self, estimate: Estimate) -> Estimate:
        return adjusted(estimate, self.script, self.setup, self.model, self._pricer.problem)

    @cached_property
    def workload(self) -> ScriptWorkload:
        own = self.base.workload
        return ScriptWorkload(own.sizes, own.schedule.examples, self.script, self.limits)

    @cached_property
    def attention(self) -> Choice:
        is_uniform = len(self.workload.sizes) == 1
        return choose_kernel(self.case, self.model, self._mixed or self._storage, is_uniform)

    @cached_property
    def setup(self) -> Setup:
        script, is_gpu = self.script, self.base.hardware.kind == "cuda"
        quantized = "fp16" if script.int8 else script.compute_dtype or "fp32"
        has_logits = script.is_older or script.label_smoothing or self.case.is_seq2seq
        is_tiled = script.trainer == "SFTTrainer" and not has_logits
        saved = self.base.source.saved_quantization
        saved = saved if saved in BITSANDBYTES_FORMATS else "none"
        fields = {
            "path": "stock",
            "dtype": self._mixed or (quantized if script.is_quantized else self._storage),
            "storage": self._storage,
            "autocast": self._mixed is not None and not script.zero_stage,
            "quantize": "int8" if script.int8 else "nf4" if script.four_bit else saved,
            "optimizer": optimizer_like(script.optimizer),
            "fused_optimizer": script.optimizer != "adamw_torch",
            "attention": self.attention.kernel,
            "stock_loss": ("tiles" if is_gpu else "unfused-tiles") if is_tiled else "full",
            "micro_batch_tokens": min(script.micro_batch * int(self.workload.longest[0, 0]), 2**31),
            "checkpointed_layers": self.base.source.layer_count
            * (script.checkpointing and self.base.source.can_checkpoint),
        }
        return Setup.model_validate(fields | self._engine)

    def as_plan(self) -> Plan:
        return plan_of(replace(self.exact, setup=self.setup), self._pricer.problem, _TIME_SPREAD)

    @property
    def _traced(self) -> Setup:
        """Fused AdamW stands in for those that update one weight at a time, and `adjusted` mends the sizes.

        snugtune's own 8-bit update copies and rounds 16-bit weights, which bitsandbytes' optimizer does not.
        """
        is_replaced = self.setup.optimizer in ("adamw8bit", *["adamw"] * self.base.is_cpu)
        return self.setup.model_copy(
            update={"optimizer": "adamw", "fused_optimizer": True} if is_replaced else {}
        )

    @property
    def _engine(self) -> dict[str, Any]:
        script = self.script
        if not script.zero_stage and script.engine != "fsdp":
            return {"engine": "ddp" if script.processes > 1 else "local", "processes": script.processes}
        names = "engine", "processes", "offload_optimizer", "offload_parameters"
        fields = {name: getattr(script, name) for name in names}
        if script.zero_stage:
            hidden = self.model.config.get_text_config().hidden_size
            fields |= {
                "zero_stage": max(2, script.zero_stage),
                "bucket_size": script.bucket_size or hidden**2,
            }
        return fields

    @property
    def _mixed(self) -> Dtype | None:
        """accelerate does not autocast to fp16 on a CPU."""
        return "bf16" if self.script.bf16 else "fp16" if self.script.fp16 and not self.base.is_cpu else None

    @property
    def _storage(self) -> Any:
        script = self.script
        has_engine = script.engine in ("fsdp", "deepspeed")
        if self._mixed and has_engine and not (script.adapter or script.zero_stage):
            # FSDP, and DeepSpeed without ZeRO, keep trained weights in fp32.
            return "fp32"
        # ZeRO casts the whole model. Otherwise one 16-bit type is as large as the other.
        is_cast = script.zero_stage or self.case.weights != "fp32"
        return self._mixed if self._mixed and is_cast else self.case.weights

    @cached_property
    def _pricer(self) -> Pricer:
        script, source, job = self.script, self.base.source, self.base.job
        if script.method != job.method:
            # A fix has added an adapter.
            job = with_model_defaults(job_of(self.case, {"model": job.model}, None), source)
        # The stock path has neither GaLore nor DoRA, and prices what is nearest in size.
        job = job.model_copy(update={"method": job.method.replace("galore", "full"), "dora": False})
        if script.is_quantized and source.saved_quantization == "none":
            quantization = {
                "load_in_8bit" if script.int8 else "load_in_4bit": True,
                # bitsandbytes leaves stacks of experts alone.
                "llm_int8_skip_modules": ["experts"],
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_use_double_quant": script.double_quant,
            }
            source = replace(source, raw=source.raw | {"quantization_config": quantization})
        problem = self.base.on(script.processes)
        # A script runs with torch's own allocator settings, and not with snugtune's.
        problem = replace(
            problem, hardware=problem.hardware.model_copy(update={"expandable_segments": False})
        )
        return Pricer(replace(problem, job=job, source=source, workload=self.workload, new_token_ids=()))


def optimizer_like(name: str) -> OptimizerName:
    """The one of snugtune's whose state is nearest in size."""
    if any(word in name for word in ("adafactor", "sgd", "lomo", "galore", "apollo")):
        return "adafactor"
    return "adamw8bit" if "8bit" in name or "4bit" in name else "adamw"
