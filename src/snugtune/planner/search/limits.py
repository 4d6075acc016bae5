"""Why a setup cannot run a job on a machine. Each rule yields its reasons, which explain rejected plans."""

from collections.abc import Iterator

from snugtune.machine.detect import has_flash_kernel, why_no_compiler
from snugtune.machine.libraries import why_no_bitsandbytes, why_no_fla
from snugtune.models.t5 import T5_TYPES
from snugtune.ops.kernels.native import why_not_native
from snugtune.ops.loss import HeadFormula
from snugtune.planner.problem import Problem
from snugtune.planner.search.engines import why_not_engine
from snugtune.spec.setup import BITSANDBYTES_FORMATS, Setup

_FAST_PATH_ONLY = (
    "feed_forward_tile",
    "offload_checkpoints",
    "streamed_layers",
    "update_in_backward",
    "compile",
    "recompute_elementwise",
    "hold_weights",
    "join_projections",
    "shared_prefix",
    "cuda_graphs",
)
# The oldest card that our kernels are compiled for in the tests.
_LEAST_KERNELS_CAPABILITY = 7.5


def why_not(setup: Setup, problem: Problem) -> str | None:
    rules = (
        _graphs,
        _path,
        _precision,
        _quantization,
        _experts,
        _optimizer,
        _attention,
        _shortcuts,
        _placement,
        why_not_engine,
    )
    return next((reason for rule in rules for reason in rule(setup, problem)), None)


def _path(setup: Setup, problem: Problem) -> Iterator[str]:
    traits = problem.traits
    if setup.path != "stock":
        if setup.path != traits.path:
            yield f"this model has no {setup.path} path: {traits.why_not_fast or 'its examples can be packed'}"
        if setup.autocast or not setup.fused_optimizer or setup.stock_loss != "full":
            yield "autocast, fused_optimizer and stock_loss are switches of the stock path"
        return
    if setup.stock_loss != "full":
        config, has_more = problem.source.config, problem.job.label_smoothing or problem.new_token_ids
        if not problem.job.is_supervised:
            yield "a tiled loss is for supervised training"
        if config.is_encoder_decoder or traits.head != HeadFormula() or has_more:
            yield "a tiled loss needs a causal model's plain head, with no smoothing and no new tokens"
    yield from (f"{name} needs the fast path" for name in _FAST_PATH_ONLY if getattr(setup, name))
    if setup.checkpointed_layers and not problem.source.can_checkpoint:
        yield "transformers cannot checkpoint this model"
    if problem.job.method == "galore":
        yield "GaLore needs the fast path"
    if setup.storage != setup.dtype and not (setup.autocast and setup.dtype != "fp32"):
        yield "on the stock path, storage and dtype differ only under autocast to 16 bits"


def _precision(setup: Setup, problem: Problem) -> Iterator[str]:
    hardware = problem.hardware
    if setup.dtype not in hardware.dtypes:
        yield f"bf16 needs capability 8.0, and the {hardware.name} has {hardware.capability}"
    if setup.matmul == "onednn" and not (setup.path != "stock" and setup.dtype == "fp32" and problem.is_cpu):
        yield "oneDNN is for the fast path's fp32 products on a CPU"
    if setup.matmul == "onednn" and "onednn" not in problem.rates.matmul_flops:
        yield "this build of torch has no oneDNN"
    # The stock path allows it, to reproduce scripts that do so, and DeepSpeed keeps fp32 copies.
    has_copies = setup.engine == "deepspeed"
    if setup.storage == "fp16" and problem.job.method != "lora" and setup.path != "stock" and not has_copies:
        yield "trained weights are held in fp32 or bf16, never in fp16"
    if setup.adapter_storage == "fp32":
        return
    if problem.job.method != "lora":
        yield f"--method {problem.job.method} has no adapters"
    if setup.shards_state:
        yield f"{setup.engine} shards adapters in fp32"
    if setup.path == "stock" and setup.dtype != "bf16":
        yield "PEFT multiplies in its adapters' dtype, so on the stock path bf16 ones need bf16 products"


def _quantization(setup: Setup, problem: Problem) -> Iterator[str]:
    saved, quantize = problem.source.saved_quantization, setup.quantize
    if saved in BITSANDBYTES_FORMATS and quantize != saved:
        yield f"the model's files are already quantized, as {saved}"
    if quantize not in ("none", "nf4", "int8", saved):
        yield f"{quantize} is only for a model that is published so"
    if quantize == "none":
        return
    if problem.job.method != "lora":
        yield f"quantized weights cannot be trained, and --method {problem.job.method} trains them"
    if setup.streamed_layers and quantize == "int8" != saved:
        if setup.stream_from == "disk":
            yield "int8 layers are streamed from RAM, since a copy on disk is worth it only in NF4"
        if problem.source.experts and "quantize" not in problem.asked_for:
            yield "experts that must be quantized and streamed take NF4, which halves the copies"
    if quantize in BITSANDBYTES_FORMATS:
        yield from why_no_bitsandbytes(problem.hardware)


def _experts(setup: Setup, problem: Problem) -> Iterator[str]:
    if (setup.experts == "grouped" or setup.stream_experts_only) and not problem.source.experts:
        yield "this model has no experts that go through transformers' experts interface"
    if setup.experts == "grouped" and problem.job.method != "lora":
        yield "grouped products are for frozen experts"
    if setup.shared_prefix and problem.balancing_weight:
        yield "the routers' balancing loss needs every example's own tokens"


def _optimizer(setup: Setup, problem: Problem) -> Iterator[str]:
    if problem.job.dora and setup.engine not in ("local", "ddp"):
        yield f"--dora needs each adapted weight whole, and its lengths in fp32, which {setup.engine} rules out"
    if setup.optimizer == "adamw8bit":
        yield from why_no_bitsandbytes(problem.hardware)
    if setup.optimizer == "adamw8bit" and problem.hardware.kind == "mps":
        yield "bitsandbytes has no 8-bit AdamW for Apple's GPU"
    if not setup.update_in_backward:
        return
    if problem.job.max_grad_norm:
        yield "an update during backward cannot clip gradients, which --max-grad-norm asks for"
    if setup.dtype == "fp16":
        yield "an update during backward cannot skip a step whose fp16 gradients overflow"
    if problem.workload.sample(setup).accumulates:
        yield "an update during backward needs the whole step in one micro-batch"


def _attention(setup: Setup, problem: Problem) -> Iterator[str]:
    kernel, hardware = setup.attention, problem.hardware
    needs = problem.traits.needs
    if kernel in ("sdpa", "eager"):
        is_own = setup.path == "stock" or (needs is None and kernel == "eager")
        yield from [] if is_own else [f"{kernel} attention is the stock path's"]
        return
    if needs is None or (setup.path == "stock" and kernel in ("c", "cpu")):
        yield f"the {setup.path} path has no {kernel} kernel for this model"
        return
    if kernel == "math":
        return
    if hardware.kind != ("cpu" if kernel in ("c", "cpu") else "cuda"):
        yield f"the {kernel} attention kernel does not run on this device"
    if needs.soft_cap:
        yield f"the {kernel} attention kernel cannot cap scores, as this model does"
    if needs.sinks:
        yield f"the {kernel} attention kernel has no sinks, which this model has"
    if kernel == "c" and (reason := why_no_c(setup, problem)):
        yield reason
    if kernel in ("c", "cpu"):
        if needs.dropout and kernel == "cpu":
            yield "the CPU's fused attention has no dropout"
        if needs.position_bias and problem.job.method != "lora":
            yield "the CPU's fused attention gives the position bias no gradient"
        return
    if needs.head_size % 8:
        yield "fused attention needs a head size that is a multiple of 8"
    if kernel == "flash":
        capability = hardware.capability or 0
        if capability < 8.0:
            yield f"flash attention needs capability 8.0, and the {hardware.name} has {capability}"
        if not has_flash_kernel(hardware):
            yield "this build of torch has no flash attention"
        if setup.dtype == "fp32":
            yield "flash attention needs 16 bits"
        if needs.position_bias:
            yield "flash attention takes no position bias"
        if not needs.is_causal:
            yield "flash attention is used only where all attention is causal"
        # From PyTorch's sdp_utils.cpp, which treats capability 12 like the consumer cards before it.
        is_consumer = 8.0 < capability < 9.0 or capability >= 12.0
        too_wide = is_consumer and needs.head_size > 192 and (needs.head_size <= 224 or needs.dropout)
        if needs.head_size > 256 or too_wide:
            yield f"flash attention cannot train heads of size {needs.head_size} on this card"


def _shortcuts(setup: Setup, problem: Problem) -> Iterator[str]:
    if setup.norm == "cuda" and setup.path == "stock":
        yield "the stock path runs the model's own norms"
    if setup.norm == "cuda" and problem.hardware.kind != "cuda":
        yield "the cuda norm kernel does not run on this device"
    if setup.join_projections and (reason := why_not_joined(setup, problem)):
        yield reason
    if setup.compile and (reason := why_no_compiler(problem.hardware)):
        yield reason
    if setup.kernels != "plain" and (reason := why_no_kernels(setup, problem)):
        yield reason
    if setup.shards_weights and (setup.hold_weights or setup.recompute_elementwise):
        yield "hold_weights and recompute_elementwise need whole weights, and this engine shards them"
    if setup.shared_prefix and not problem.traits.attends_only:
        yield "a shared prefix needs a packed causal model with no recurrent or convolutional layers"
    if setup.mixer == "fla" and (reason := why_no_fla_here(setup, problem)):
        yield reason
    if setup.shared_prefix > problem.workload.shared_prefix:
        yield f"the examples begin with only {problem.workload.shared_prefix} untrained tokens in common"


def why_no_kernels(setup: Setup, problem: Problem) -> str | None:
    hardware = problem.hardware
    if setup.path == "stock":
        return "the stock path runs the model's own operations"
    if setup.compile:
        return "compile=true does the work of the fused kernels with torch.compile"
    if setup.kernels == "c":
        return why_no_c(setup, problem)
    if hardware.kind != "cuda":
        return "Triton's kernels need a CUDA card"
    if (hardware.capability or 0) < _LEAST_KERNELS_CAPABILITY:
        return f"the fused kernels need capability 7.5, and the {hardware.name} has {hardware.capability}"
    return why_no_compiler(hardware, "a fused kernel")


def why_no_c(setup: Setup, problem: Problem) -> str | None:
    if not problem.is_cpu or setup.dtype != "fp32":
        return "the kernels in C are for a CPU, in fp32"
    return why_not_native()


def why_no_fla_here(setup: Setup, problem: Problem) -> str | None:
    if not (problem.traits.has_delta_rule and setup.path != "stock" and setup.dtype != "fp32"):
        return "flash-linear-attention needs 16 bits, and a model with a gated delta rule on the fast path"
    return next(why_no_fla(problem.hardware), None)


def why_not_joined(setup: Setup, problem: Problem) -> str | None:
    if problem.job.method != "lora" or setup.shards_weights:
        return "only frozen weights that are not sharded can be joined"
    if setup.quantize != "none" and problem.hardware.kind != "cuda":
        return "joining quantized layers saves time only on a GPU"
    return None


def _placement(setup: Setup, problem: Problem) -> Iterator[str]:
    has_own_memory = problem.hardware.kind == "cuda"
    if setup.streamed_layers and problem.job.method != "lora":
        yield "only frozen layers can be streamed"
    if not has_own_memory and (
        setup.offload_checkpoints or (setup.streamed_layers and setup.stream_from == "ram")
    ):
        yield "this device's memory is the host's RAM, so moving things there frees nothing"
    if setup.offload_checkpoints and not setup.checkpointed_layers:
        yield "offload_checkpoints needs checkpointed layers"
    if setup.allocator == "lean" and not problem.is_cpu:
        yield "the lean allocator is for a CPU"


def _graphs(setup: Setup, problem: Problem) -> Iterator[str]:
    if not setup.cuda_graphs:
        return
    traits = problem.traits
    if problem.hardware.kind != "cuda":
        yield "CUDA graphs need an NVIDIA card"
    if not problem.job.is_supervised:
        yield "CUDA graphs replay only the steps of supervised training"
    if setup.engine != "local":
        yield f"CUDA graphs cannot replay what {setup.engine} sends between processes"
    if setup.streamed_layers or setup.offload_checkpoints:
        yield "CUDA graphs cannot replay the copies of streamed layers or of offloaded checkpoints"
    if setup.update_in_backward:
        yield "CUDA graphs cannot replay an update during backward"
    if setup.shared_prefix:
        yield "CUDA graphs compute a shared prefix for each example"
    if traits.has_experts:
        yield "CUDA graphs are not used for a mixture of experts"
    if traits.has_idle_parameters:
        yield "CUDA graphs need every batch to pass through every parameter"
    is_packed_decoder = traits.attends_only and traits.needs and not problem.source.is_seq2seq
    if not (is_packed_decoder or problem.source.config.model_type in T5_TYPES):
        yield "CUDA graphs need T5, or a packed causal model with no recurrent or convolutional layers"
