"""How a job runs. A setup changes speed and memory, and leaves what is learned alone, rounding apart."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from snugtune.spec.base import Spec

EngineName = Literal["local", "ddp", "fsdp", "deepspeed"]
# "padded" has the fast path's layers, on batches that are padded since the model cannot be packed.
PathName = Literal["fast", "padded", "stock"]
Dtype = Literal["fp32", "bf16", "fp16"]
# The last three only for a model that is published so.
Quantize = Literal["none", "nf4", "int8", "fp4", "fp8", "mxfp4"]
OptimizerName = Literal["adamw", "adamw8bit", "adafactor"]
# "c" is our own for a CPU, and "sdpa" and "eager" are transformers' own.
AttentionKernel = Literal["c", "cpu", "flash", "efficient", "math", "sdpa", "eager"]
MatmulKernel = Literal["torch", "onednn"]
# One expert at a time, or grouped products over blocks of rows, for which the host never waits.
ExpertsKernel = Literal["loop", "grouped"]
NormKernel = Literal["plain", "cuda"]
Kernels = Literal["plain", "triton", "c"]

DTYPE_BYTES: dict[Dtype, int] = {"fp32": 4, "bf16": 2, "fp16": 2}
BITSANDBYTES_FORMATS = ("nf4", "int8", "fp4")

LAYER_COUNTS = ("checkpointed_layers", "streamed_layers")
ENGINE_FIELDS = (
    "engine",
    "processes",
    "zero_stage",
    "offload_optimizer",
    "offload_parameters",
    "bucket_size",
)

Positive = Annotated[int, Field(ge=1, le=2**31)]
Natural = Annotated[int, Field(ge=0, le=2**31)]


class Setup(Spec):
    """Every field can be pinned with `--set key=value`."""

    path: PathName = "fast"
    engine: EngineName = "local"
    # One for each device, on all machines together.
    processes: Annotated[int, Field(ge=1, le=4096)] = 1
    # DeepSpeed's: 2 shards gradients and optimizer state, and 3 the weights too. 0 with other engines.
    zero_stage: Annotated[Literal[0, 2, 3], BeforeValidator(lambda value: int(str(value)))] = 0
    # Whether a sharding engine keeps its shards of these in host RAM. FSDP offloads both or neither.
    offload_optimizer: bool = False
    offload_parameters: bool = False
    # Numbers that DeepSpeed sends at once.
    bucket_size: Natural = 0
    # Of the matmuls.
    dtype: Dtype = "fp32"
    # Of the model's weights that are not quantized.
    storage: Dtype = "fp32"
    # Of LoRA's matrices, their gradients and AdamW's state for them.
    adapter_storage: Literal["fp32", "bf16"] = "fp32"
    # In fp16, whether the residual stream is kept in fp32 even for a model that is not known to overflow.
    fp32_residual: bool = False
    quantize: Quantize = "none"
    optimizer: OptimizerName = "adamw"
    attention: AttentionKernel = "math"
    matmul: MatmulKernel = "torch"
    norm: NormKernel = "plain"
    # For a hybrid's delta rule and state spaces: plain PyTorch, or flash-linear-attention's kernels.
    mixer: Literal["plain", "fla"] = "plain"
    experts: ExpertsKernel = "loop"
    # For norms, rotary positions, activations, the loss, adapters' casts and NF4: PyTorch's operations, or ours.
    kernels: Kernels = "plain"
    # Whether norms, activations and rotary positions go through torch.compile.
    compile: bool = False
    # Whether micro-batches are padded to a few sizes, for each of which a CUDA graph is replayed.
    cuda_graphs: bool = False
    # Whether queries, keys and values are one product, and gate and up another.
    join_projections: bool = False
    # Tokens that every example begins with, which a micro-batch computes once.
    shared_prefix: Natural = 0
    # An example that is longer makes a micro-batch by itself.
    micro_batch_tokens: Positive = 2048
    # Whether linear layers compute a norm's or an activation's result again in backward, instead of keeping it.
    recompute_elementwise: bool = False
    checkpointed_layers: Natural = 0
    # Whether a dequantized weight is held across a feed-forward's tiles, and from a layer's replay to its backward.
    hold_weights: bool = False
    # Positions whose logits exist at once.
    loss_chunk: Positive = 256
    # Tokens that pass through a feed-forward at once; 0 for all of them.
    feed_forward_tile: Natural = 0
    offload_checkpoints: bool = False
    streamed_layers: Natural = 0
    stream_from: Literal["ram", "disk"] = "ram"
    # Whether a streamed layer keeps all but its experts on the device.
    stream_experts_only: bool = False
    update_in_backward: bool = False
    # Under GRPO, the answers that are decoded at once, and whether their steps are replayed as CUDA graphs.
    sampled_rows: Natural = 0
    sampling_graphs: bool = False
    # On a CPU, whether the heap has room to keep freed memory for reuse, or must give it back near the peak.
    allocator: Literal["reuse", "lean"] = "reuse"
    # The stock path's own switches, for reproducing other scripts.
    autocast: bool = False
    fused_optimizer: bool = True
    # Full logits, or TRL's tiles of them: with its Triton kernel, and without.
    stock_loss: Literal["full", "tiles", "unfused-tiles"] = "full"

    @property
    def pads(self) -> bool:
        return self.path != "fast"

    @property
    def shards_state(self) -> bool:
        """Whether each process holds only its share of the gradients and the optimizer's state."""
        return self.engine in ("fsdp", "deepspeed")

    @property
    def shards_weights(self) -> bool:
        return self.engine == "fsdp" or self.zero_stage == 3

    @property
    def joins_in_pieces(self) -> bool:
        return self.join_projections and self.quantize != "none"

    @property
    def streams_by_expert(self) -> bool:
        """Off a card, the loop reads streamed experts one ahead, and so needs no room for a whole layer of them."""
        return self.experts == "loop" and not self.names_a_card

    @property
    def names_a_card(self) -> bool:
        return self.norm == "cuda" or self.attention in ("flash", "efficient")

    @property
    def arrangement(self) -> str:
        """The engine, in words."""
        name = {"local": "one process", "deepspeed": f"ZeRO-{self.zero_stage}"}.get(
            self.engine, self.engine.upper()
        )
        offloaded = ["weights"] * self.offload_parameters + ["optimizer"] * self.offload_optimizer
        count = f" on {self.processes} processes" if self.processes > 1 else ""
        return name + count + (f" with {' and '.join(offloaded)} in host RAM" if offloaded else "")

    def on_one_device(self) -> "Setup":
        """The step that each process runs, with no engine around it."""
        return self.model_copy(update={name: Setup.model_fields[name].default for name in ENGINE_FIELDS})

    def differences(self, other: "Setup") -> dict[str, Any]:
        """This setup's fields, where they are not as in the other."""
        return {name: value for name, value in self if value != getattr(other, name)}
