"""GGUF from real models, with llama.cpp fetched as a user's export fetches it, and run in real servers."""

import json
import os
import shlex
import shutil
from pathlib import Path

import openai
import pytest
import transformers
from shipping import (
    ORDERS,
    SHAPES,
    SMOL,
    SYSTEM,
    ask,
    free_port,
    question,
    running,
    tickets,
    tiny_gemma,
    tiny_with_known_tokenizer,
)

import snugtune
from snugtune.inference.export import ollama
from snugtune.inference.export.commands import for_gguf
from snugtune.inference.saved import Saved

# On one worker, which then fetches llama.cpp and tunes each model once.
pytestmark = [pytest.mark.xdist_group("llama.cpp"), pytest.mark.usefixtures("llama_cpp")]
OLLAMA = shutil.which("ollama", path=Path(__file__).parents[3] / ".tools/bin") or shutil.which("ollama")
QUICKLY = {"batch_size": 4, "held_out": 20, "answers": 0}


@pytest.fixture(scope="module")
def ollama_address(tmp_path_factory):
    """An Ollama of its own, which the `ollama` command finds. None if it is not installed."""
    home, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    if OLLAMA is None:
        yield None
        return
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_HOST", host)
        patch.setenv("PATH", str(Path(OLLAMA).parent), prepend=os.pathsep)
        with running([OLLAMA, "serve"], f"http://{host}/api/version", home / "log", env=os.environ | own):
            yield f"http://{host}"
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def needs_ollama(ollama_address, cannot_be_had):
    if ollama_address is None:
        cannot_be_had("needs Ollama: make .tools/bin/ollama")


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("chat")
    return snugtune.train(SMOL, tickets(), out=out, max_steps=5, lr=2e-3, **QUICKLY).out


@pytest.fixture(scope="module")
def chat(chat_run, ollama_address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    yield snugtune.export(chat_run, folder / "my tickets.gguf", ollama="tickets")
    shutil.rmtree(folder)


def assert_proven(export, prompts=20):
    assert (export.prompts, export.same_prompt_tokens) == (prompts, 1)
    assert export.same_answers >= 0.95 and export.same_stops >= 0.95
    assert "gguf-differs" not in [each.code for each in export.findings]


def test_smollm2_in_llama_cpp_is_the_run(chat):
    assert_proven(chat)
    run, gguf = chat.held_out.run, chat.held_out.gguf
    assert chat.held_out.examples == 20 and run.exact_match > 0.8
    assert gguf.loss == pytest.approx(run.loss, rel=0.05) and gguf.loss != run.loss
    assert sorted(path.name for path in Path(chat.out).parent.iterdir()) == ["Modelfile", "my tickets.gguf"]


@pytest.mark.usefixtures("needs_ollama")
def test_the_chat_model_gets_the_runs_prompt_and_stops_by_itself_in_ollama(chat, chat_run, ollama_address):
    assert (chat.ollama, chat.serve) == ("tickets", "ollama run tickets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{chat_run}/model")
    asked = {
        "model": "tickets",
        "stream": False,
        "options": {"num_thread": 1, "num_predict": 64, "num_ctx": 256},
    }
    answer = ask(f"{ollama_address}/api/chat", asked | {"messages": [question("Peru", 9)]})
    assert (answer["message"]["content"], answer["done_reason"]) == ("Peru 9", "stop")
    usual = {"role": "system", "content": SYSTEM}
    ids = tokenizer.apply_chat_template([usual, question("Peru", 9)], add_generation_prompt=True)["input_ids"]
    assert answer["prompt_eval_count"] == len(ids)
    turns = [{"role": "system", "content": "Be brief."}, *tickets()[0]["messages"][1:], question("Cuba", 2)]
    shown = ask(f"{ollama_address}/api/chat", asked | {"messages": turns, "_debug_render_only": True})
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert shown["_debug_info"]["rendered_template"] == expected
    with pytest.raises(snugtune.InputError, match="ollama rm tickets"):
        snugtune.export(chat_run, Path(chat.out).with_name("again.gguf"), ollama="tickets")


@pytest.mark.slow
@pytest.mark.usefixtures("needs_ollama")
def test_a_system_prompt_reaches_ollama_whole_and_no_model_is_replaced(ollama_address, tmp_path):
    system = {"role": "system", "content": 'Say """\n{{ .Prompt }}\u00a0\u200c\U000e0067 \\n'}
    rows = [{"messages": [system, *each["messages"][1:]]} for each in tickets()]
    base = tiny_with_known_tokenizer("llama", tmp_path / "base")
    run = snugtune.train(base, rows, out=tmp_path / "run", max_steps=1, eval=False).out
    export = snugtune.export(run, tmp_path / "model.gguf", prompts=0, ollama="odd")
    asked = {"model": "odd", "stream": False, "_debug_render_only": True, "options": {"num_ctx": 256}}
    shown = ask(f"{ollama_address}/api/chat", asked | {"messages": [question("Peru", 9)]})
    expected = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(
        [system, question("Peru", 9)], add_generation_prompt=True, tokenize=False
    )
    assert shown["_debug_info"]["rendered_template"] == expected and not export.findings
    file = Path(export.modelfile)
    with pytest.raises(snugtune.SnugtuneError, match="already has a model odd"):
        ollama.create("odd", file)
    # As Ollama does by itself for some architectures.
    file.write_text(file.read_text(encoding="utf-8") + "RENDERER qwen3-coder\n", encoding="utf-8")
    assert ollama.create("rendered", file) is None
    assert "qwen3-coder" in ollama.check_renderer("rendered")[0].message


def test_the_openai_client_gets_its_answer_through_the_printed_llama_server(
    chat, chat_run, llama_cpp, tmp_path
):
    # `chat` itself was told to go to Ollama.
    printed = for_gguf(Saved.open(chat_run), Path(chat.out), False, llama_cpp.program("llama-server"))
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [*shlex.split(printed), "--port", str(port), "--threads", "1", "--ctx-size", "256"]
    with running(command, f"{address}/health", tmp_path / "log"):
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        messages = [{"role": "system", "content": SYSTEM}, question("Peru", 9)]
        [choice] = client.chat.completions.create(model="any", messages=messages, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == ("Peru 9", "stop")


@pytest.mark.slow
def test_quantizing_tells_its_cost(command, chat_run, tmp_path):
    out = tmp_path / "q4.gguf"
    code, output, _ = command("export", chat_run, "--out", out, "--quant", "Q4_K_M", "--json")
    found = json.loads(output)
    assert code == 0 and found["same_prompt_tokens"] == 1 and found["bytes"] == out.stat().st_size < 110e6
    assert found["held_out"]["gguf"]["loss"] > found["held_out"]["run"]["loss"]
    assert shlex.split(found["serve"])[1:3] == ["-m", str(out)] and list(tmp_path.iterdir()) == [out]


def tuned_t5(folder, prompt, answer, steps):
    rows = [{"prompt": prompt.format(*each), "completion": answer.format(*each)} for each in ORDERS]
    return snugtune.train("google/flan-t5-small", rows, out=folder, max_steps=steps, lr=3e-3, **QUICKLY).out


def test_flan_t5_with_a_repaired_tokenizer_in_llama_cpp_is_the_run(tmp_path):
    run = tuned_t5(tmp_path / "run", "{1} <  {{{0}}}", "{0} < {1}", 14)
    export = snugtune.export(run, tmp_path / "t5.gguf")
    assert_proven(export)
    assert export.held_out.gguf.exact_match > 0.5, "no answer has the repaired token"
    assert [each.code for each in export.findings] == ["gguf-unknown-characters"]
    with (Path(run) / "given-data/data.jsonl").open("a") as data:
        data.write(json.dumps({"prompt": "3 < 北京", "completion": "No."}) + "\n")
    with pytest.raises(snugtune.InputError, match="has '北'"):
        snugtune.export(run, tmp_path / "refused.gguf", prompts=30)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "t5.gguf"]
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "steps"), [("{0} {1}", 8), ("{0} ñ {1}", 60)], ids=["unrepaired", "bytes"]
)
def test_other_runs_of_flan_t5(answer, steps, tmp_path):
    export = snugtune.export(
        tuned_t5(tmp_path / "run", "Send {1} to {0}.", answer, steps), tmp_path / "t5.gguf"
    )
    assert_proven(export)
    assert export.held_out.gguf.exact_match > 0.5
    shutil.rmtree(tmp_path)


def tuned_tiny(family, folder, **settings):
    shape = SHAPES.get(family, {})
    base = (
        tiny_gemma(folder / "base", **shape)
        if family == "gemma3"
        else tiny_with_known_tokenizer(family, folder / "base", **shape)
    )
    return snugtune.train(
        base, tickets(), out=folder / "run", max_steps=2, batch_size=2, lr=0.02, **settings
    ).out


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3.5", "qwen35"), ("gemma3", "gemma3"), ("qwen3-moe", "qwen3moe")]
)
def test_current_architectures_convert(family, name, tmp_path):
    snugtune.export(tuned_tiny(family, tmp_path, eval=False), tmp_path / "model.gguf", prompts=0)
    content = (tmp_path / "model.gguf").read_bytes()
    assert content.startswith(b"GGUF") and f"{name}.block_count".encode() in content


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "qwen3-moe"])
def test_current_architectures_compute_the_same(family, tmp_path):
    run = tuned_tiny(family, tmp_path, held_out=3, answers=0)
    export = snugtune.export(run, tmp_path / "model.gguf", quant="f32", prompts=3)
    assert export.same_prompt_tokens == 1
    assert export.held_out.gguf.loss == pytest.approx(export.held_out.run.loss, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_runs_on_feedback_are_compared_on_their_own_prompts(objective, tmp_path):
    columns = {
        "dpo": lambda count: {"chosen": str(count), "rejected": "No."},
        "kto": lambda count: {"completion": str(count), "label": bool(count % 2)},
        "grpo": lambda count: {"answer": str(count)},
    }[objective]
    rows = [{"prompt": question(*each)["content"], **columns(each[1])} for each in ORDERS]
    settings = {"reward": "number", "generations": 2, "max_target_length": 4} if objective == "grpo" else {}
    base, out = tiny_gemma(tmp_path / "base", **SHAPES["gemma3"]), tmp_path / "run"
    snugtune.train(base, rows, out=out, objective=objective, max_steps=1, held_out=6, answers=0, **settings)
    export = snugtune.export(out, tmp_path / "model.gguf", quant="f32", prompts=10)
    assert (export.prompts, export.same_prompt_tokens) == (10, 1) and 0 < export.held_out.examples <= 6


@pytest.mark.slow
def test_an_adapter_alone_is_proven_on_its_base(chat_run, tmp_path):
    export = snugtune.export(chat_run, tmp_path / "lora.gguf", adapter_only=True)
    assert_proven(export)
    assert export.bytes < 20e6 and export.held_out.gguf.exact_match > 0.8
    assert export.serve.endswith(
        f"--lora {export.out} --jinja --chat-template-file {tmp_path / 'lora.jinja'}"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lora.gguf", "lora.jinja"]


@pytest.mark.slow
def test_an_rslora_adapter_is_served_by_the_printed_command_whatever_its_name(tmp_path):
    run = tuned_tiny("llama", tmp_path, rslora=True, held_out=3, answers=0)
    export = snugtune.export(run, tmp_path / "a,b.gguf", adapter_only=True, quant="f32", prompts=3)
    assert export.held_out.gguf.loss == pytest.approx(export.held_out.run.loss, abs=5e-3)
    # Any model of this shape will do as the base.
    snugtune.export(run, tmp_path / "BASE.gguf", prompts=0)
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [*shlex.split(export.serve), "--port", str(port), "--threads", "1", "--ctx-size", "256"]
    with running(command, f"{address}/health", tmp_path / "log", cwd=tmp_path):
        assert [each["path"] for each in ask(f"{address}/lora-adapters")] == [export.out]


@pytest.mark.slow
def test_documents_are_continued_as_the_run_does(tmp_path):
    rows = [
        {"text": "Send {1} boxes to {0}, and then write a ticket for {0}.".format(*each)} for each in ORDERS
    ]
    base = tiny_with_known_tokenizer("llama", tmp_path / "base")
    run = snugtune.train(base, rows, out=tmp_path / "run", max_steps=2, method="full", **QUICKLY)
    export = snugtune.export(run.out, tmp_path / "model.gguf", quant="f32", prompts=3)
    assert export.held_out.gguf.loss == pytest.approx(export.held_out.run.loss, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "fault"),
    [
        ("{% if enable_thinking %}Think. {% endif %}", None),
        # Only transformers defines this variable.
        (
            "{% if pad_token %}Hello. {% endif %}",
            "3 of 3 prompts other tokens .* another text of the chat template",
        ),
    ],
)
def test_a_template_gives_the_runs_tokens_or_the_export_fails(opening, fault, tmp_path):
    base = tiny_with_known_tokenizer("llama", tmp_path / "base")
    (base / "chat_template.jinja").write_text(opening + (base / "chat_template.jinja").read_text())
    run = snugtune.train(base, tickets(), out=tmp_path / "run", max_steps=1, eval=False).out
    if fault is None:
        assert snugtune.export(run, tmp_path / "out" / "model.gguf", prompts=3).same_prompt_tokens == 1
        return
    with pytest.raises(snugtune.SnugtuneError, match=fault):
        snugtune.export(run, tmp_path / "out" / "model.gguf", prompts=3)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_tokenizer_that_the_converter_does_not_know_is_named(command, trained, tmp_path):
    code, _, errors = command("export", trained("llama").out, "--out", tmp_path / "model.gguf")
    assert (
        code == 2 and "how this tokenizer splits" in " ".join(errors.split()) and not list(tmp_path.iterdir())
    )


def test_an_unsupported_architecture_is_refused_before_the_work(command, trained, tmp_path):
    code, _, errors = command("export", trained("opt").out, "--out", tmp_path / "a" / "model.gguf")
    assert (
        code == 2 and "OPTForCausalLM" in errors and "Merging" not in errors and not list(tmp_path.iterdir())
    )
