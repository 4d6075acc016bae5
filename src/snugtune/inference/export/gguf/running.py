"""Asking a GGUF in llama.cpp's own programs, as its users will."""

import http.client
import json
import re
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch

from snugtune.inference.export.gguf.converting import AS_A_FOLDER, NEWER_LLAMA_CPP
from snugtune.inference.export.gguf.llama_cpp import LlamaCpp, complaint
from snugtune.inference.export.gguf.prompts import Prompt
from snugtune.spec.errors import SnugtuneError

# Build 9222 parses each answer, and fails on bytes that are not UTF-8. This parser reads nothing.
_NO_PARSER = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "cache_prompt": False, **_NO_PARSER}
_END_MARK = " [end of text]"


@dataclass(frozen=True)
class Server:
    """llama-server, on a loopback port and with a key that only this process knows."""

    llama_cpp: LlamaCpp
    process: Popen[bytes]
    port: int
    key: str
    log: Path

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """By the two steps that its chat endpoint takes."""
        text = prompt.text
        if prompt.messages:
            asked = {"messages": list(map(_as_openai, prompt.messages)), "tools": list(prompt.tools)}
            text = self._post("/apply-template", asked)["prompt"]
        return self._post("/tokenize", {"content": text, "add_special": True, "parse_special": True})[
            "tokens"
        ]

    def answer(self, ids: list[int], limit: int) -> tuple[list[int], bool]:
        """The new tokens, and whether it stopped by itself."""
        found = self._post(
            "/completion", {"prompt": ids, "n_predict": limit, "return_tokens": True, **_GREEDY}
        )
        return found["tokens"], found["stop_type"] == "eos"

    def loss(self, ids: list[int], answer: list[int]) -> float | None:
        """Summed over the answer's tokens. A grammar forces each, and the server tells how likely it was."""
        grammar = "root ::= " + " ".join(f"<[{token}]>" for token in answer)
        asked = {"prompt": ids, "n_predict": len(answer), "grammar": grammar, "n_probs": 1, **_GREEDY}
        found = self._post("/completion", asked).get("completion_probabilities", [])
        logs = [each["logprob"] for each in found]
        # It leaves out a token that ends inside a character, or is too unlikely for fp32. NaN comes as null.
        if [each["id"] for each in found] != answer or None in logs or min(logs) < -1e4:
            return None
        return -sum(logs)

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(OSError, http.client.HTTPException):
                if self._request("GET", "/health")[0] == 200:
                    return
            time.sleep(0.05)
        raise _cannot_run(self.log)

    def _post(self, path: str, content: dict[str, Any]) -> Any:
        try:
            status, body = self._request("POST", path, json.dumps(content))
        except (OSError, http.client.HTTPException) as error:
            raise _cannot_run(self.log) from error
        self.llama_cpp.sample(self.process)
        if status != 200:
            raise SnugtuneError(
                f"llama-server refuses one of the run's prompts, so the GGUF was removed: {body[:400]}",
                f"{NEWER_LLAMA_CPP} {AS_A_FOLDER}",
            )
        return json.loads(body)

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            return response.status, response.read().decode("utf-8", "replace")


@contextmanager
def serving(
    llama_cpp: LlamaCpp, model: Sequence[object], slots: int, tokens: int, folder: Path
) -> Iterator[Server]:
    """`model` is the flags that name the files. It answers `slots` prompts at once, of `tokens` with the answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key, log = secrets.token_hex(16), folder / "server.log"
    command = [llama_cpp.program("llama-server"), *model, *_sizes(slots * tokens), "--jinja"]
    command += ["--parallel", slots, "--kv-unified", "--cache-ram", 0, "--host", "127.0.0.1", "--port", port]
    with llama_cpp.started(command, log, LLAMA_API_KEY=key) as process:
        server = Server(llama_cpp, process, port, key, log)
        server.wait_until_ready()
        yield server


def complete(
    llama_cpp: LlamaCpp, model: Sequence[object], prompt: Prompt, limit: int, folder: Path
) -> tuple[list[int], str, bool]:
    """For an encoder-decoder, which llama-server cannot run: the prompt's ids, the answer, and whether it stopped."""
    asked, log, output = folder / "prompt.txt", folder / "completion.log", folder / "answer.txt"
    asked.write_bytes(prompt.text.encode())
    output.write_bytes(b"")
    # The encoder takes its whole input at once, and llama.cpp may make more tokens of it than the run did.
    tokens = 2 * len(prompt.ids) + limit
    command = [llama_cpp.program("llama-completion"), *model, *_sizes(tokens), "-b", tokens, "-ub", tokens]
    command += ["--binary-file", asked, "--no-escape", "-no-cnv", "--verbose-prompt", "--no-display-prompt"]
    if not llama_cpp.run([*command, "-n", limit, "--temp", 0, "--repeat-penalty", 1], log, output):
        raise _cannot_run(log)
    listing = log.read_text("utf-8", "replace").rpartition("number of tokens in prompt")[2]
    text = output.read_text("utf-8", "replace").rstrip()
    ids = list(map(int, re.findall(r"(\d+) -> '", listing)))
    return ids, text.removesuffix(_END_MARK).strip(), text.endswith(_END_MARK)


def _sizes(tokens: int) -> list[object]:
    # Repacking would hold a second copy of quantized weights.
    return ["--ctx-size", tokens + 64, "--threads", torch.get_num_threads(), "--no-warmup", "--no-repack"]


def _as_openai(message: dict[str, Any]) -> dict[str, Any]:
    calls = [{"type": "function", **each} for each in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _cannot_run(log: Path) -> SnugtuneError:
    return SnugtuneError(
        f"llama.cpp cannot run the GGUF, so it was removed: {complaint(log)}",
        f"{NEWER_LLAMA_CPP} {AS_A_FOLDER}",
    )
