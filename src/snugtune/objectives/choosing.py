"""From a job to its objective."""

from snugtune.objectives.dpo import Dpo
from snugtune.objectives.grpo import Grpo
from snugtune.objectives.kto import Kto
from snugtune.objectives.likelihood import Objective
from snugtune.objectives.sft import Sft
from snugtune.spec.job import Job


def objective_for(job: Job) -> Objective:
    """`job` has its defaults resolved."""
    beta = job.beta or 0.0
    if job.objective == "dpo":
        return Dpo(beta, job.preference_loss or "sigmoid")
    if job.objective == "kto":
        return Kto(beta)
    return Grpo(beta) if job.objective == "grpo" else Sft(job.label_smoothing)
