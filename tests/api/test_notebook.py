"""The example notebook, unchanged, in a real kernel, and then a cell that is stopped as Jupyter stops one."""

import json
import os
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.xdist_group("kernel")

EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
LONG_RUN = "snugtune.train(MODEL, rows[:16], max_steps=40, batch_size=2, eval=False, out={!r}, resume=True)"
MORE_CELLS = {
    "stopped": "del peft_model\n" + LONG_RUN.format("stopped"),
    "left": """import gc, json
from snugtune.models.network import Network
print(json.dumps(sum(issubclass(type(each), Network) for each in gc.get_objects())))""",
    "resumed": f"""resumed, whole = {LONG_RUN.format("stopped")}, {LONG_RUN.format("whole")}
print(json.dumps([resumed.losses, whole.losses]))""",
    "mistake": "snugtune.train(MODEL, rows, max_length=0)",
}


class Client(NotebookClient):
    """Keeps every drawing of each cell, and presses stop at the first sign of training in one of them."""

    drawings: dict[str, list[str]] = {}
    has_stopped = False

    def process_message(self, msg, cell, cell_index):
        if html := msg["content"].get("data", {}).get("text/html"):
            self.drawings.setdefault(cell.id, []).append(html)
            if cell.id == "stopped" and '"stage">Training' in html and not self.has_stopped:
                self.has_stopped = True
                self.km.provisioner.process.send_signal(2)
        return super().process_message(msg, cell, cell_index)


@pytest.fixture(scope="module")
def executed(tiny_model, tmp_path_factory):
    if os.name != "posix":
        pytest.skip("stops the kernel with a signal")
    folder = tmp_path_factory.mktemp("notebook")
    shutil.copytree(tiny_model("llama"), folder / "Qwen" / "Qwen3-0.6B")
    book = nbformat.read(EXAMPLE, 4)
    book.cells += [nbformat.v4.new_code_cell(source, id=name) for name, source in MORE_CELLS.items()]
    client = Client(book, timeout=600, allow_errors=True, resources={"metadata": {"path": folder}})
    client.execute(env=os.environ | {"IPYTHONDIR": str(folder / "ipython")})
    return {cell.id: cell for cell in book.cells if cell.cell_type == "code"}, client.drawings, folder


def printed(cell):
    return "".join(each.text for each in cell.outputs if each.get("name") == "stdout")


def test_the_example_runs_cleanly_and_shows_its_results(executed):
    cells, drawings, _ = executed
    outputs = [each for name, cell in cells.items() if name not in MORE_CELLS for each in cell.outputs]
    noise = [each for each in outputs if each.output_type == "error" or each.get("name") == "stderr"]
    # tqdm says this when transformers is imported in any kernel that has no ipywidgets.
    assert [each for each in noise if "IProgress not found" not in each.get("text", "")] == []
    assert "It fits on" in drawings["cell-5"][0]
    *live, result = drawings["cell-7"]
    # One output that is redrawn, and then the result.
    assert len(cells["cell-7"].outputs) == 2 and len(live) > 5
    assert all(words in live[-1] for words in ("100%", "step 28/28", "<polyline", "Done."))
    assert all(words in result for words in ("Valid JSON", "is_brief", "16 held out", "Sample answers"))
    assert drawings["cell-9"][0].count('<pre class="answer">') == 2
    assert printed(cells["cell-10"]) and printed(cells["cell-12"]).strip()


def test_stopping_a_cell_saves_frees_the_model_and_says_how_to_go_on(executed):
    cells, drawings, folder = executed
    error = cells["stopped"].outputs[-1]
    assert error.ename == "StoppedError" and "Stopped at step" in drawings["stopped"][-1]
    assert "snugtune.train('stopped', resume=True)" in error.traceback[-1]
    assert json.loads(printed(cells["left"])) == 0
    resumed, whole = json.loads(printed(cells["resumed"]))
    assert resumed == whole and len(whole) == 40
    # No step was taken twice.
    assert (folder / "stopped" / "events.jsonl").read_text().count('"kind":"step"') == 40


def test_a_mistake_gets_its_line_its_cause_and_no_traceback(executed):
    (error,) = executed[0]["mistake"].outputs
    line, cause, _, in_python = error.traceback
    assert line == f"In: {MORE_CELLS['mistake']}" and cause.startswith("InputError: --max-length")
    assert in_python.endswith("is the argument max_length.")
