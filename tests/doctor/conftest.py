import textwrap

import pytest

from snugtune.doctor.describing.describe import describe
from snugtune.doctor.reading.files import Material


@pytest.fixture
def write(tmp_path):
    """Saves a text, without its indentation and its first empty line."""

    def save(text, name="train.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text).removeprefix("\n"), encoding="utf-8")
        return path

    return save


@pytest.fixture
def read():
    """The script that these files describe."""

    def described(*paths, capability=8.0, cards=None, processes=None):
        material = Material()
        for path in paths:
            material.read(path)
        return describe(material, capability, cards, processes)

    return described


@pytest.fixture
def no_plan(monkeypatch):
    """Spares the search for snugtune's own plan, which has its own tests."""
    monkeypatch.setattr("snugtune.doctor.pricing.examination.make_plan", lambda problem: None)
