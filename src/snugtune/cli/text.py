"""Showing users' text on a terminal, as text."""

import re

from rich.text import Text

from snugtune.spec.findings import Finding

# Control characters but tab and newline, and the overrides that reorder what a terminal shows.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def plain(text: str, style: str = "") -> Text:
    """Text that Rich will not read as markup, with terminal escapes made visible."""
    return Text(_UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text), style=style)


def finding_text(finding: Finding) -> Text:
    text = Text.assemble(
        (f"{finding.severity}: ", _SEVERITY_STYLES[finding.severity]), plain(finding.message)
    )
    if finding.fix:
        text.append_text(plain(f" {finding.fix}"))
    return text.append(f" [{finding.code}]", style="dim")
