"""The result of `snugtune data`, as JSON and on a terminal."""

import io
import json

from rich.console import Console

from snugtune.cli.data_view import show_data_report
from snugtune.spec.data_report import DataReport


def printed(report, encoding="utf-8"):
    output = io.TextIOWrapper(io.BytesIO(), encoding=encoding, newline="")
    show_data_report(Console(file=output, width=100), report)
    output.seek(0)
    return output.read()


def test_the_json_keys_and_counts(bench):
    path = bench.file([("red", "green"), ("red red", "blue blue"), {"prompt": "red"}])
    report = bench.prepare(bench.model("word_level"), path, show=1, skip_bad_rows=True).report
    as_json = json.loads(report.model_dump_json())

    assert as_json.pop("shape") and as_json.pop("findings")
    assert as_json == {
        "objective": "sft",
        "examples": 2,
        "held_out": 0,
        "dropped": 1,
        "truncated": 0,
        "tokens": 16,
        "trained_tokens": 5,
        "max_length": 16,
        "max_target_length": None,
        "shown": [{"context": "User : red Assistant :", "trained": "green </s>"}],
    }
    assert [(each.shortest, each.examples) for each in report.histogram] == [(7, 1), (8, 0), (9, 1)]
    assert "⟦green </s>⟧" in printed(DataReport.model_validate_json(report.model_dump_json()))


def test_the_trained_part_is_marked_without_colour_and_text_stays_text(bench):
    row = bench.chat("[bold]q[/bold] \x1b[2J", "[red]one", "q2", "two")
    text = printed(bench.prepare(bench.model(), [row]).report)

    assert "[bold]q[/bold] \\x1b[2J\nAssistant:\n⟦[red]one</s>⟧\nUser:\nq2\nAssistant:\n⟦two</s>⟧" in text
    assert "\x1b" not in text and "[chat-template-added]" in text and "█" in text


def test_a_windows_code_page_can_show_it(bench):
    text = printed(bench.prepare(bench.model(), [("é", "漢")]).report, encoding="cp1252")
    assert "é\nAssistant:\n[[?</s>]]" in text and "#" in text
