"""What a network's parts are built from: the job, the setup, and the kernels that the setup names."""

from dataclasses import dataclass

import torch

from snugtune.ops.attention.pattern import PatternMaker
from snugtune.ops.device import Device
from snugtune.ops.dropout import Dropout, MaskPool
from snugtune.ops.matmul import Matmul
from snugtune.spec.job import Job
from snugtune.spec.setup import Setup


@dataclass(frozen=True)
class Runtime:
    job: Job
    setup: Setup
    device: Device
    matmul: Matmul
    masks: MaskPool
    # fp32 where the residual stream passes fp16's range, else the matmuls' dtype.
    residual_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.matmul.dtype

    @property
    def stream_matmul(self) -> Matmul:
        """For layers that read or write the residual stream, which may be wider than the products."""
        return self.matmul.widened() if self.residual_dtype != self.dtype else self.matmul

    @property
    def patterns(self) -> PatternMaker:
        return PatternMaker(self.setup.attention, self.device, self.dtype)

    def dropout(self, probability: float) -> Dropout:
        return self.masks.site(probability, self.dtype)

    def residual_dropout(self, probability: float) -> Dropout:
        return self.masks.site(probability, self.residual_dtype)
