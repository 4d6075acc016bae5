"""Loading a function that is named as FILE.py:FUNCTION."""

import sys

import pytest

from snugtune.spec.errors import InputError
from snugtune.spec.user_code import load_function


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_as_notepad_saves_it_may_import_its_neighbour_and_is_not_run_as_a_script(tmp_path):
    (tmp_path / "neighbour_of_scoring.py").write_text("FACTOR = 3\n")
    lines = [
        "from __future__ import annotations",
        "import dataclasses, json",
        "from neighbour_of_scoring import FACTOR",
        "@dataclasses.dataclass",
        "class Point: x: int",
        "def score(text): return FACTOR * Point(json.loads(text)).x  # é",
        "if __name__ == '__main__': raise SystemExit(1)",
    ]
    (tmp_path / "json.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert load_function(f"{tmp_path / 'json.py'}:score")("2") == 6
    assert load_function(len) is len


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("", "own.py", "FILE.py:FUNCTION"),
        ("", "other.py:score", "other.py cannot be read"),
        ("def scores(): pass", "own.py:score", "Did you mean scores"),
        ("score = 1", "own.py:score", "defines no function"),
        ("\ndef score(:", "own.py:score", "SyntaxError.*line 2"),
        ("\n\nimport not_installed", "own.py:score", "not_installed.*own.py, line 3"),
        ("raise SystemExit(2)", "own.py:score", "__main__"),
    ],
)
def test_each_mistake_is_named(tmp_path, text, name, words):
    (tmp_path / "own.py").write_text(text)
    with pytest.raises(InputError, match=words) as caught:
        load_function(str(tmp_path / name), "--reward")
    assert caught.value.message.startswith("--reward")
