"""Showing users' text on a terminal, as text."""

from rich.text import Text

from snugtune.spec.findings import Finding
from snugtune.spec.text import with_escapes_visible

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def plain(text: str, style: str = "") -> Text:
    """Text that Rich will not read as markup, with terminal escapes made visible."""
    return Text(with_escapes_visible(text), style=style)


def finding_text(finding: Finding) -> Text:
    text = Text.assemble(
        (f"{finding.severity}: ", _SEVERITY_STYLES[finding.severity]), plain(finding.message)
    )
    if finding.fix:
        text.append_text(plain(f" {finding.fix}"))
    return text.append(f" [{finding.code}]", style="dim")
