"""The rounds of a sweep, which halve its field, and what their scores say."""

from pathlib import Path

from snugtune.inference.evaluation.verdict import Comparison
from snugtune.spec.sweep import Trial, settings_text
from snugtune.trainer.sweeping.ledger import Entry, Ledger, trial_folder


def rounds(trials: int, is_timed: bool) -> list[tuple[int, float]]:
    """For each round, how many trials take part, and the share of its own run that each has done by the end.

    Six trials reach a tenth, three a quarter and two a half. With `--time` the shares are halved.
    """
    sizes = [trials]
    while sizes[-1] > 2:
        sizes.append(-(-sizes[-1] // 2))
    return [(size, (0.5 if is_timed else 1) / max(2, 2 * size - 2)) for size in sizes]


def cost_in_runs(trials: int, is_timed: bool) -> float:
    """Of the steps alone, with the winner's last ones."""
    cost = reached = 0.0
    for size, share in rounds(trials, is_timed):
        cost, reached = cost + size * (share - reached), share
    return cost + 1 - reached


def ranked(ledger: Ledger, round_: int) -> list[int]:
    """The trials that were scored in this round, best first. One of them may have failed in a later round."""
    entries = ledger.entries
    scored = [n for n, each in enumerate(entries) if len(each.scores) > round_]
    return sorted(scored, key=lambda number: entries[number].scores[round_].loss)


def best_sound(ledger: Ledger) -> list[int]:
    """The best of the trials that came furthest without failing, or none."""
    latest_first = reversed(range(max(len(each.scores) for each in ledger.entries)))
    order = (number for round_ in latest_first for number in ranked(ledger, round_))
    return [number for number in order if not ledger.entries[number].failure][:1]


def trials_of(ledger: Ledger, folder: Path, winner_out: Path) -> tuple[Trial, ...]:
    assert ledger.winner is not None
    winner = ledger.entries[ledger.winner]
    return tuple(
        _trial(entry, winner, winner_out if entry is winner else trial_folder(folder, number))
        for number, entry in enumerate(ledger.entries)
    )


def _trial(entry: Entry, winner: Entry, out: Path) -> Trial:
    trial = Trial(settings=entry.settings, out=str(out), is_best=entry is winner, failure=entry.failure)
    if entry.failure or not entry.scores:
        return trial
    # Both had done the same share of their runs, and are scored on the same rows.
    last = min(len(entry.scores), len(winner.scores)) - 1
    own, theirs = entry.scores[last], winner.scores[last]
    trial = trial.model_copy(update={"loss": own.loss, "steps": own.step})
    if entry is winner:
        return trial
    (winners, counts), (owns, _) = (zip(*each.blocks, strict=True) for each in (theirs, own))
    comparison = Comparison.of("loss", winners, owns, counts)
    figures = {"behind": own.loss - theirs.loss, "interval": comparison.interval}
    return trial.model_copy(update=figures | {"within_noise": comparison.verdict != "worse"})


def verdict_text(trials: tuple[Trial, ...], rows: int) -> str:
    best = next(each for each in trials if each.is_best)
    text = f"{settings_text(best.settings)} won, by its loss on {rows:,} row{'s' * (rows > 1)} set aside for choosing."
    rivals = [each for each in trials if each.within_noise is not None]
    if not rivals:
        return text
    if rivals[0].interval is None:
        return f"{text} That is too few rows to tell its lead from noise."
    if close := [settings_text(each.settings) for each in rivals if each.within_noise]:
        return f"{text} These were within noise of it when they were stopped, and may be as good: {'; '.join(close)}."
    return f"{text} Every rival was clearly behind it when it was stopped."
