import textwrap

import pytest

import snugtune
from snugtune.doctor.describing.describe import describe
from snugtune.doctor.reading.files import Material
from snugtune.spec.job_file import read_job_file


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
def emit(tmp_path):
    """The diagnosis of these files, and the settings in the job file that it writes."""

    def emitted(*paths, **flags):
        (path := tmp_path / "emitted.yaml").unlink(missing_ok=True)
        diagnosis = snugtune.diagnose(*paths, emit=path, **{"gpu": "RTX4090"} | flags)
        return diagnosis, read_job_file(path)

    return emitted


@pytest.fixture
def no_plan(monkeypatch):
    """Spares the search for snugtune's own plan, which has its own tests."""
    monkeypatch.setattr("snugtune.doctor.pricing.examination.make_plan", lambda problem: None)
