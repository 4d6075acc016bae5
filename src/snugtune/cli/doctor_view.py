"""A diagnosis on a terminal."""

from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from snugtune.cli.text import finding_text, plain
from snugtune.spec.diagnosis import Diagnosis, ScriptFinding
from snugtune.spec.plan import Plan
from snugtune.spec.units import format_duration, format_size

_PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "loss", "engine")


def show_diagnosis(console: Console, diagnosis: Diagnosis, emitted: str | None) -> None:
    for finding in diagnosis.findings:
        console.print(plain(_where(finding), "bold") + finding_text(finding.model_copy(update={"fix": ""})))
        if finding.fix:
            console.print(Text("  fix: ", "green") + plain(finding.fix))
    columns = {"As written": diagnosis.estimate, "With snugtune": diagnosis.plan}
    if plans := {title: plan for title, plan in columns.items() if plan}:
        console.print()
        console.print(_side_by_side(list(plans), list(plans.values())), soft_wrap=False)
    counts = Counter(finding.severity for finding in diagnosis.findings)
    totals = [f"{counts[kind] or 'no'} {kind}{'s' * (counts[kind] != 1)}" for kind in ("error", "warning")]
    console.print(Text(f"\n{', '.join(totals).capitalize()}.", "bold"))
    if diagnosis.emitted:
        console.print(
            plain(f"\nThe job for snugtune is in {emitted}. " + "\n".join(diagnosis.emitted.summary))
        )


def _where(finding: ScriptFinding) -> str:
    cell = f" cell {finding.cell}" if finding.cell else ""
    return f"{finding.file}{cell}:{finding.line}: " if finding.file else ""


def _side_by_side(titles: list[str], plans: list[Plan]) -> Table:
    hardware = plans[0].hardware
    count = f"{hardware.devices} x " if hardware.devices > 1 else ""
    table = Table(box=None)
    table.add_column(plain(f"Predicted for {count}{hardware.name}"))
    for title in titles:
        table.add_column(title, justify="right")
    table.add_row("Fits", *("yes" if each.fits else "no" for each in plans))
    table.add_row(
        f"Memory, of {format_size(hardware.memory_bytes)}",
        *(format_size(each.peak_bytes or 0) for each in plans),
    )
    for name in _PARTS:
        if any(each.memory.get(name, 0) >= 2**19 for each in plans):
            table.add_row(f"  {name}", *(format_size(each.memory.get(name, 0)) for each in plans))
    table.add_row("  overhead", *(format_size(sum(each.modelled.values())) for each in plans))
    table.add_row("Host RAM", *(format_size(each.host_ram_bytes or 0) for each in plans))
    table.add_row("Steps", *(f"{each.steps:,}" for each in plans))
    table.add_row("Time", *(format_duration(each.seconds or 0) for each in plans))
    table.add_row("Tokens per second", *(f"{each.tokens_per_second:,.0f}" for each in plans))
    table.add_row("Compute type", *(each.setup.dtype for each in plans))
    table.add_row("Quantization", *(each.setup.quantize for each in plans))
    table.add_row("Optimizer", *(each.setup.optimizer for each in plans))
    table.add_row("Checkpointed layers", *(str(each.setup.checkpointed_layers) for each in plans))
    return table
