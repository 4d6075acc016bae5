"""What follows the last step of a run with `--time`: how much evaluation it can afford, and how long that takes."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugtune.data.prepare import Prepared
from snugtune.data.prompting import answer_lengths, answer_limit
from snugtune.inference.evaluation.evaluator import usual_answer_count
from snugtune.inference.evaluation.verdict import FEWEST_ROWS
from snugtune.inference.serving.footprint import Demand
from snugtune.inference.serving.planning import Deployment, plan_serving
from snugtune.planner.problem import Problem
from snugtune.spec.plan import Plan
from snugtune.spec.setup import DTYPE_BYTES

# The evaluation gets these shares of the time: for rows that were split off, and for those of --eval-data.
_SHARES = {False: 0.1, True: 0.5}
_FEWEST_SCORED = 32
# For the tokenizer, the scores and the report.
_SAVING_SECONDS, _SCORING_SECONDS = 1.0, 3.0
# Both models pass a row forward, against training on it once.
_SCORING_PER_TRAINING = 0.85


class Ending(NamedTuple):
    seconds: float
    answers: int | None
    # How many of the held-out rows are scored. None for all.
    rows: int | None = None


def loading_seconds(problem: Problem) -> float:
    return problem.source.parameter_count * DTYPE_BYTES[problem.source.saved_dtype] / problem.rates.disk_bytes


def plan_ending(
    problem: Problem, plan: Plan, data: Prepared | None, answers: int | None, has_metric: bool
) -> Ending:
    """A count of `answers` that the user gave is kept, whatever it takes."""
    job, sizes = problem.job, problem.workload.held_out
    fixed = _SAVING_SECONDS + (plan.disk_bytes or 0) / problem.rates.disk_bytes
    if sizes is None:
        return Ending(fixed, answers)
    fixed += _SCORING_SECONDS + loading_seconds(problem) * (1 if job.method == "lora" else 2)
    row_seconds = _SCORING_PER_TRAINING * float(sizes[:, 0].mean()) / (plan.tokens_per_second or math.inf)
    allowed = _SHARES[job.eval_data is not None] * (job.time or 0)
    usual, answering = (0, lambda _: 0.0) if answers == 0 else _answering(problem, plan, data)
    wanted = min(len(sizes), usual if answers is None else answers)

    def most(limit: int, seconds: Callable[[int], float]) -> int:
        return bisect.bisect_right(range(limit + 1), allowed, key=seconds) - 1

    rows = most(len(sizes), lambda count: count * row_seconds + answering(min(count, wanted)))
    rows = min(len(sizes), max(rows, _FEWEST_SCORED, answers or 0))
    if answers is None and usual:
        affordable, fewest = most(min(rows, wanted), answering), min(FEWEST_ROWS, wanted)
        # A metric or a reward that the user asked for has nothing to score without answers.
        answers = affordable if affordable >= fewest else fewest if has_metric or job.reward else 0
    return Ending(fixed + rows * row_seconds + answering(min(rows, answers or 0)), answers, rows)


def _answering(problem: Problem, plan: Plan, data: Prepared | None) -> tuple[int, Callable[[int], float]]:
    """How many rows a run with no time limit answers, and the seconds that both models take for a count."""
    if data is None or data.held_out is None or not data.is_chat or plan.seconds is None:
        return 0, lambda _: 0.0
    job, sizes = problem.job, data.held_out.sizes
    mean_answer = float(np.mean(answer_lengths(data.held_out)))
    prompts, limit = sizes[:, 0] - sizes[:, 2], max(answer_limit(data.train), answer_limit(data.held_out))
    serving = plan_serving(
        problem.source,
        job.model_copy(update={"quantize": plan.setup.quantize, "adapter": None}),
        problem.new_token_ids,
        Demand(sizes, prompts, limit),
        Deployment((plan.hardware,), problem.rates, {}, plan.setup.storage),
    )

    def seconds(count: int) -> float:
        chosen = prompts[np.arange(count) * len(prompts) // max(1, count)]
        return 2 * serving.answering_seconds(chosen, round(count * mean_answer), limit, 1) if count else 0.0

    is_asked_for = job.eval_data is not None or bool(job.reward)
    return usual_answer_count(len(prompts), mean_answer, is_asked_for), seconds
