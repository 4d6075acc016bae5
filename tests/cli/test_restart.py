import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from snugtune.cli.restart import CARD_FILES

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or any(map(os.path.exists, CARD_FILES)),
    reason="only a glibc machine with no card restarts",
)
SCRIPT = str(Path(sys.executable).with_name("snugtune"))
CALLER = "from snugtune.cli.main import main; main()"
OFF, OWN = "glibc.malloc.tcache_count=0", "glibc.malloc.arena_max=2"


@pytest.mark.parametrize(
    ("command", "given", "starts"),
    [
        (["-m", "snugtune", "train"], "", ["", OFF]),
        ([SCRIPT, "train"], OWN, [OWN, f"{OWN}:{OFF}"]),
        ([SCRIPT, "train"], "glibc.malloc.tcache_count=3", ["glibc.malloc.tcache_count=3"]),
        ([SCRIPT, "plan"], "", [""]),
        (["-m", "cProfile", "-m", "snugtune", "train"], "", [""]),
        (["-c", CALLER, "train"], "", [""]),
    ],
)
def test_only_the_train_command_starts_again_and_it_keeps_the_users_tunables(
    tmp_path, command, given, starts
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os; print('started with', os.environ['GLIBC_TUNABLES'], flush=True)"
    )
    done = subprocess.run(
        [sys.executable, *command, "--help"],
        env=os.environ | {"GLIBC_TUNABLES": given, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    before, _ = done.stdout.split("Usage:")
    assert before.splitlines() == [f"started with {each}" for each in starts]
