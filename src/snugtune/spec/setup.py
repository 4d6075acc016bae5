"""How a job runs. A setup changes speed and memory, and leaves what is learned alone, rounding apart."""

from typing import Annotated, Any, Literal

from pydantic import Field

from snugtune.spec.base import Spec

Dtype = Literal["fp32", "bf16", "fp16"]
Quantize = Literal["none", "nf4", "int8"]
OptimizerName = Literal["adamw", "adamw8bit", "adafactor"]
# "sdpa" and "eager" are transformers' own, on the stock path.
AttentionKernel = Literal["cpu", "flash", "efficient", "math", "sdpa", "eager"]
MatmulKernel = Literal["torch", "onednn"]

DTYPE_BYTES: dict[Dtype, int] = {"fp32": 4, "bf16": 2, "fp16": 2}

Positive = Annotated[int, Field(ge=1, le=2**31)]
Natural = Annotated[int, Field(ge=0, le=2**31)]


class Setup(Spec):
    """Every field can be pinned with `--set key=value`."""

    path: Literal["fast", "stock"] = "fast"
    engine: Literal["local"] = "local"
    # Of the matmuls.
    dtype: Dtype = "fp32"
    # Of the model's weights that are not quantized. Adapters are always fp32.
    storage: Dtype = "fp32"
    quantize: Quantize = "none"
    optimizer: OptimizerName = "adamw"
    attention: AttentionKernel = "math"
    matmul: MatmulKernel = "torch"
    # An example that is longer makes a micro-batch by itself.
    micro_batch_tokens: Positive = 2048
    checkpointed_layers: Natural = 0
    # Positions whose logits exist at once.
    loss_chunk: Positive = 256
    # Tokens that pass through a feed-forward at once; 0 for all of them.
    feed_forward_tile: Natural = 0
    offload_checkpoints: bool = False
    streamed_layers: Natural = 0
    stream_from: Literal["ram", "disk"] = "ram"
    update_in_backward: bool = False
    # On a CPU, whether the heap has room to keep freed memory for reuse, or must give it back near the peak.
    allocator: Literal["reuse", "lean"] = "reuse"
    # The stock path's own switches, for reproducing other scripts.
    autocast: bool = False
    fused_optimizer: bool = True

    def differences(self, other: "Setup") -> dict[str, Any]:
        """This setup's fields, where they are not as in the other."""
        return {name: value for name, value in self if value != getattr(other, name)}
