"""DeepSpeed's config, written from a job and a setup. It needs no DeepSpeed."""

import math
from typing import Any

from snugtune.spec.job import Job
from snugtune.spec.setup import Setup
from snugtune.step.recipe import FIRST_LOSS_SCALE, clipping_limit


def zero_config(job: Job, setup: Setup) -> dict[str, Any]:
    # Pinning would round buffers of tens of gigabytes up to powers of two.
    in_ram = {"device": "cpu", "pin_memory": False}
    zero: dict[str, Any] = {
        "stage": setup.zero_stage,
        "reduce_bucket_size": setup.bucket_size,
        "allgather_bucket_size": setup.bucket_size,
        "overlap_comm": False,
        # It would replace a function of torch's.
        "memory_efficient_linear": False,
    }
    zero |= {"offload_optimizer": in_ram} if setup.offload_optimizer else {}
    zero |= {"offload_param": in_ram} if setup.offload_parameters else {}
    if setup.zero_stage == 3:
        zero |= {
            "sub_group_size": 4 * setup.bucket_size,
            "stage3_prefetch_bucket_size": setup.bucket_size,
            "stage3_max_live_parameters": 2 * setup.bucket_size,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
        }
    return {
        # snugtune makes the micro-batches, weighs their losses and ends each step, so these mean nothing.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "managed_gradient_accumulation": False,
        "gradient_clipping": clipping_limit(job),
        "bf16": {"enabled": setup.storage == "bf16"},
        "fp16": {
            "enabled": setup.storage == "fp16",
            "initial_scale_power": round(math.log2(FIRST_LOSS_SCALE)),
            "hysteresis": 1,
        },
        "zero_optimization": zero,
        # torch's fused AdamW runs on offloaded state too, and unlike DeepSpeed's own needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
