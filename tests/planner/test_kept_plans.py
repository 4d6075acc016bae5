"""A plan is kept, and is given again only while all that it depends on is unchanged."""

import shutil
import subprocess
import sys

import pytest
from any_model import change_config
from mock_hub import NAME, serving

import snugtune
from snugtune.api import planning
from snugtune.machine import host
from snugtune.planner import machines

_AGAIN = """
import sys, snugtune
print(snugtune.plan(sys.argv[1], gpu="T4", max_length=64).model_dump_json())
assert "torch" not in sys.modules
"""


def test_the_same_plan_comes_back_without_torch_and_any_change_gives_a_new_one(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    first = snugtune.plan(folder, gpu="T4", max_length=64)
    again = subprocess.run([sys.executable, "-c", _AGAIN, folder], capture_output=True, text=True, check=True)
    assert snugtune.Plan.model_validate_json(again.stdout) == first
    assert (
        snugtune.plan(folder, gpu="T4", max_length=64, rank=64).memory["adapters"] > first.memory["adapters"]
    )
    change_config(folder, intermediate_size=640)
    assert snugtune.plan(folder, gpu="T4", max_length=64).memory["weights"] > first.memory["weights"]


@pytest.fixture
def is_new(monkeypatch):
    """Whether a plan had to be made. Only the first is really searched for, and stands for the later ones."""
    made, real = [], planning.new_plan

    def new_plan(*arguments, **options):
        made.append(made[0] if made else real(*arguments, **options))
        return made[0]

    def ask(*arguments, **options):
        before = len(made)
        ask.plan = snugtune.plan(*arguments, **{"max_length": 16, "batch_size": 1} | options)
        return len(made) > before

    monkeypatch.setattr(planning, "new_plan", new_plan)
    return ask


def test_a_change_in_the_data_or_the_tokenizer_gives_a_new_plan(is_new, tiny_model, pairs_file, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    job = {"model": folder, "data": pairs_file, "gpu": "T4", "max_length": 64}
    assert is_new(**job) and not is_new(**job)
    pairs_file.write_text(pairs_file.read_text().replace("Count", "Start"))
    assert is_new(**job) and not is_new(**job)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert is_new(**job) and not is_new(**job)
    # What a folder of data holds is not looked through.
    assert is_new(**job | {"data": tmp_path}) and is_new(**job | {"data": tmp_path})


def test_a_push_to_the_hub_gives_a_new_plan(is_new, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    with serving(tmp_path / "hub-cache") as hub:
        hub.push(folder)
        assert is_new(NAME, gpu="T4") and not is_new(NAME, gpu="T4")
        change_config(folder, intermediate_size=640)
        hub.push(folder)
        assert is_new(NAME, gpu="T4")


def test_a_plan_for_this_machine_follows_its_free_memory_and_its_pace(is_new, tiny_model, monkeypatch):
    now = {"free": 2**33, "held": 2**29, "slowdown": 1.0}
    monkeypatch.setattr(host, "usable_ram_bytes", lambda: now["free"])
    monkeypatch.setattr(host, "resident_bytes", lambda: now["held"])
    monkeypatch.setattr(machines, "slowdown_now", lambda *_: now["slowdown"])
    model = tiny_model("llama")
    assert is_new(model)
    first = is_new.plan
    now |= {"free": 2**33 - 2**25, "slowdown": 3.0}
    assert not is_new(model) and is_new.plan.seconds == pytest.approx(3 * first.seconds)
    now["free"] = 2**32
    assert is_new(model)
    now["held"] = 2**30
    assert is_new(model)


def test_a_plan_that_just_fitted_is_not_given_again_with_a_little_less_free(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "resident_bytes", lambda: 2**29)
    monkeypatch.setattr(machines, "slowdown_now", lambda *_: 1.0)
    model, job = tiny_model("llama"), {"max_length": 16, "batch_size": 1}
    peak = snugtune.plan(model, **job).peak_bytes
    for free in (peak + 1, peak - 1):
        monkeypatch.setattr(host, "usable_ram_bytes", lambda free=free: free)
        plan = snugtune.plan(model, **job)
        assert plan.hardware.memory_bytes == free and plan.fits == (plan.peak_bytes <= free)
