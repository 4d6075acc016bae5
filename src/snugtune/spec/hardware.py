"""A machine as the planner sees it, detected or named."""

from typing import Literal

from snugtune.spec.base import Spec
from snugtune.spec.findings import Finding
from snugtune.spec.machine import OperatingSystem
from snugtune.spec.setup import Dtype


class Gpu(Spec):
    """A card in the catalogue."""

    name: str
    aliases: tuple[str, ...] = ()
    capability: float
    memory_mib: int
    tflops: dict[Dtype, float]
    gb_per_second: float
    # Between host and card, with pinned memory.
    link_gb_per_second: float = 12.0
    # Between cards that have NVLink, as NCCL's bus bandwidth. Others talk through the host's link.
    peer_gb_per_second: float | None = None
    source: str = ""


class Rates(Spec):
    """Per second, or in seconds."""

    # Keyed by dtype, and by "onednn" for fp32 products through oneDNN.
    matmul_flops: dict[str, float]
    attention_flops: dict[str, float]
    memory_bytes: float
    # What the host spends on each operation, whatever its size.
    launch_seconds: float
    link_bytes: float = 12e9
    disk_bytes: float = 1e9
    # Between processes. The default is gloo's, on one machine.
    peer_bytes: float = 1e9
    # For work that is bound by arithmetic on a CPU, for each element or byte, by its kind in the cost rules.
    extra_seconds: dict[str, float] = {}

    def best_matmul_flops(self, dtype: str) -> float:
        """In fp32, that of the quicker of a CPU's two libraries."""
        return max(self.matmul_flops[dtype], self.matmul_flops.get("onednn", 0) if dtype == "fp32" else 0)


class Hardware(Spec):
    name: str
    kind: Literal["cpu", "cuda", "mps"]
    # The device's name in torch; None for a machine that is only named.
    device: str | None
    devices: int = 1
    capability: float | None = None
    # All that one device may hold. On a CPU, the process's resident memory.
    memory_bytes: int
    # With several devices, the same for each, by its name in torch and the roomiest first.
    device_memory: dict[str, int] = {}
    # None where it is no limit.
    ram_bytes: int | None
    cores: int | None = None
    os: OperatingSystem
    # Whether a card's allocator runs with torch's expandable segments.
    expandable_segments: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def dtypes(self) -> tuple[Dtype, ...]:
        """Those that it can multiply in. Before capability 8.0 a card only emulates bf16."""
        return ("fp32", "fp16") if (self.capability or 8) < 8 else ("fp32", "bf16", "fp16")

    def of_rank(self, index: int) -> "Hardware":
        """As one of several processes on this machine sees it."""
        if not self.device_memory:
            return self
        device, memory = list(self.device_memory.items())[index]
        return self.model_copy(
            update={"device": device if self.kind == "cuda" else self.device, "memory_bytes": memory}
        )
