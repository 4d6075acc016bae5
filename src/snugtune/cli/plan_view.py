"""A plan on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from snugtune.cli.text import finding_text, plain
from snugtune.spec.plan import Plan
from snugtune.spec.units import format_duration, format_size

_BAR_WIDTH = 48
# Each part has a letter as well as a colour, so that the bar reads in a log too.
_PARTS = {
    "weights": ("W", "blue"),
    "adapters": ("A", "cyan"),
    "gradients": ("G", "magenta"),
    "optimizer": ("O", "yellow"),
    "activations": ("X", "green"),
    "loss": ("L", "red"),
    "engine": ("E", "bright_blue"),
}
_MODELLED = ("m", "bright_black")


def show_plans(console: Console, plan: Plan, longest: bool) -> None:
    if plan.comparison:
        console.print(_comparison(plan.comparison, longest), soft_wrap=False)
    else:
        if longest and plan.fits:
            console.print(Text(f"The longest length that fits is {plan.max_length:,} tokens.", "bold"))
        show_plan(console, plan)
        _show_reasons(console, plan)
    for finding in dict.fromkeys(each for one in plan.comparison or [plan] for each in one.findings):
        console.print(finding_text(finding))
    if not plan.fits and not plan.comparison:
        from snugtune.planner.explain import why_nothing_fits

        message, fix = why_nothing_fits(plan)
        console.print(plain(f"\n{message}\n", "bold red") + plain(fix))


def show_plan(console: Console, plan: Plan) -> None:
    if plan.peak_bytes is None or plan.seconds_range is None:
        return
    hardware, (quick, slow) = plan.hardware, plan.seconds_range
    console.print(plain(f"Plan for {hardware.name} (predicted): {setup_summary(plan)}", "bold"))
    console.print(
        Text.assemble(
            "  Memory  ",
            _bar(plan),
            f" {format_size(plan.peak_bytes)} of {format_size(hardware.memory_bytes)}",
        )
    )
    legend = [
        (*_PARTS[name], name, plan.memory[name]) for name in _PARTS if plan.memory.get(name, 0) >= 2**19
    ]
    legend += [
        (*_MODELLED, f"{name} (modelled)", size) for name, size in plan.modelled.items() if size >= 2**19
    ]
    for letter, colour, name, size in legend:
        console.print(Text.assemble(" " * 10, (letter, colour), f" {format_size(size):>10}  {name}"))
    console.print(
        f"  Time    {format_duration(quick)} to {format_duration(slow)} for {plan.steps:,} steps and "
        f"{plan.tokens:,} tokens, at about {plan.tokens_per_second:,.0f} tokens/s"
    )
    if plan.reference_seconds:
        console.print(
            f"          plus about {format_duration(plan.reference_seconds)} for the base model to score the answers"
        )
    ram, disk = format_size(plan.host_ram_bytes or 0), format_size(plan.disk_bytes or 0)
    spill = f" and {format_size(plan.spill_bytes)} for streaming" if plan.spill_bytes else ""
    console.print(f"  Host    {ram} of RAM, {disk} of disk for the result{spill}")


def setup_summary(plan: Plan) -> str:
    setup = plan.setup
    words = [
        setup.engine != "local" and setup.arrangement,
        setup.dtype,
        setup.path != "fast" and f"{setup.path} path",
        setup.quantize != "none" and setup.quantize,
        setup.adapter_storage == "bf16" and "bf16 adapters",
        setup.optimizer != "adamw" and setup.optimizer,
        setup.checkpointed_layers and f"{setup.checkpointed_layers} layers checkpointed",
        setup.streamed_layers and f"{setup.streamed_layers} streamed",
        f"{setup.micro_batch_tokens:,} tokens at a time",
    ]
    return ", ".join(word for word in words if isinstance(word, str))


def _show_reasons(console: Console, plan: Plan) -> None:
    console.print(Text("Why" if plan.fits else "The leanest setup", "bold"))
    for reason in plan.reasons:
        console.print(plain(f"  {reason}"))
    if plan.scaling:
        console.print(_scaling(plan), soft_wrap=False)
    if plan.rejected and plan.fits:
        console.print(Text("Rejected", "bold"))
        for rival in plan.rejected:
            changes = " ".join(
                f"{key}={str(value).lower()}" for key, value in rival.setup.differences(plan.setup).items()
            )
            console.print(plain(f"  {changes}: {rival.reason}"))


def _scaling(plan: Plan) -> Table:
    table = Table("GPUs", "Fits", "Memory each", "Time", "Engine", box=None)
    for each in plan.scaling:
        time = format_duration(each.seconds) if each.fits else ""
        table.add_row(
            str(each.processes),
            "yes" if each.fits else "no",
            format_size(each.peak_bytes),
            time,
            each.setup.arrangement,
        )
    return table


def _bar(plan: Plan) -> Text:
    whole = max(plan.hardware.memory_bytes, plan.peak_bytes or 0)
    sizes = [(*look, plan.memory.get(name, 0)) for name, look in _PARTS.items()] + [
        (*_MODELLED, sum(plan.modelled.values()))
    ]
    bar, filled = Text(), 0
    for letter, colour, size in sizes:
        filled += size
        bar.append(letter * (round(filled / whole * _BAR_WIDTH) - len(bar)), colour)
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    # The bracket closes at the budget, so what does not fit sticks out.
    edge = round(plan.hardware.memory_bytes / whole * _BAR_WIDTH)
    return Text.assemble("[", bar[:edge], "]", bar[edge:])


def _comparison(plans: tuple[Plan, ...], longest: bool) -> Table:
    table = Table(
        "GPU",
        "Fits",
        *["Longest"] * longest,
        "Memory",
        "Host RAM",
        "Time",
        "Setup",
        title="Predicted",
        box=None,
    )
    for plan in plans:
        table.add_row(
            plain(plan.hardware.name),
            "yes" if plan.fits else "no",
            *[f"{plan.max_length:,}"] * longest,
            format_size(plan.peak_bytes or 0),
            format_size(plan.host_ram_bytes or 0),
            format_duration(plan.seconds or 0) if plan.fits else "",
            setup_summary(plan),
        )
    return table
