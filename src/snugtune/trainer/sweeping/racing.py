"""Successive halving: every trial starts its own run, and after each round the better half goes on."""

import math
import shutil
from pathlib import Path

from snugtune.spec.clock import elapsed_seconds
from snugtune.spec.errors import OverflowedError, SnugtuneError
from snugtune.spec.request import Request
from snugtune.spec.results import Emit
from snugtune.spec.sweep import settings_text
from snugtune.trainer.loop import UnsoundStepError
from snugtune.trainer.run import fetch_base
from snugtune.trainer.sweeping.field import Sources, line_up
from snugtune.trainer.sweeping.judging import best_sound, ranked, rounds
from snugtune.trainer.sweeping.keeping import model_kept
from snugtune.trainer.sweeping.ledger import Ledger

# No round begins after this share of `--time`, so that the winner can still finish.
_LATEST_ROUND = 0.5


def race(
    ledger: Ledger,
    requests: list[Request],
    sources: Sources,
    given_files: dict[str, Path],
    folder: Path,
    emit: Emit,
) -> None:
    """Goes on from what the ledger has, until it names a winner."""
    runners, data = line_up(requests, sources, folder, emit)
    entries, limit = ledger.entries, requests[0].job.time
    emit("plan", plan=runners[0].plan)
    for finding in data.report.findings:
        emit("finding", finding=finding)
    largest = max(runners, key=lambda each: each.plan.disk_bytes or 0)
    base = fetch_base(largest.problem, largest.plan, folder, emit)
    ledger.rows = len(data.set_aside or ())
    ledger.save(folder)
    kept = _kept_with_the_sweep(given_files, folder)
    for runner in runners:
        runner.write_down(kept)

    def advance(number: int, share: float) -> None:
        entry = entries[number]
        try:
            score = runners[number].advance(share, data, base, emit)
            if math.isfinite(score.loss):
                entry.scores.append(score)
            else:
                entry.failure = f"Its loss is not finite after step {score.step:,}."
        except (UnsoundStepError, OverflowedError) as error:
            entry.failure = error.message.partition(" The state of")[0]
        runners[number].write_down(kept)
        ledger.spent_seconds = elapsed_seconds()
        ledger.save(folder)
        if entry.failure:
            runners[number].retire(entry.failure)

    field, plan = list(range(len(entries))), rounds(len(entries), bool(limit))
    with model_kept():
        for round_, (_, share) in enumerate(plan):
            for number in field:
                if len(entries[number].scores) <= round_ and not entries[number].failure:
                    name = settings_text(entries[number].settings)
                    stage = f"Round {round_ + 1} of {len(plan)}: {name} trains to {share:.0%} of its run"
                    # Trials may differ in their steps and tokens, which a progress line goes by.
                    emit("stage", phase="training", stage=stage, plan=runners[number].plan)
                    advance(number, share)
            # If all that were ahead have failed since, one that was stopped starts again.
            if not (best := ranked(ledger, round_) or best_sound(ledger)):
                raise SnugtuneError(f"Every trial failed. {entries[field[0]].failure}", "Try lower rates.")
            has_begun = any(len(each.scores) + bool(each.failure) > round_ + 1 for each in entries)
            is_late = limit and elapsed_seconds() > _LATEST_ROUND * limit and not has_begun
            if is_over := round_ + 1 == len(plan) or len(best) == 1 or is_late:
                ledger.winner = best[0]
                ledger.save(folder)
            # The losers' checkpoints must not go before the decision is safe from a kill.
            field = sorted(best[: 1 if is_over else plan[round_ + 1][0]])
            for number in set(best) - set(field):
                runners[number].retire("The sweep stopped it, since other settings had a lower loss.")
            if is_over:
                return


def _kept_with_the_sweep(given_files: dict[str, Path], folder: Path) -> dict[str, str]:
    """Rows that were given in memory, so that every trial's job file can name them."""
    kept = {key: folder.absolute() / "given-data" / path.name for key, path in given_files.items()}
    for key, path in kept.items():
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(given_files[key], path)
    return {key: str(path) for key, path in kept.items()}
