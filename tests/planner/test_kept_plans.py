"""A plan for a named card is kept, and is given again only while all that it depends on is unchanged."""

import shutil
import subprocess
import sys

from any_model import change_config

import snugtune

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
