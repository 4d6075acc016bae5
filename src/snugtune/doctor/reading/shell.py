"""Shell lines that launch a training script: the launcher, the script's flags and the environment."""

import ast
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from snugtune.doctor.python.expressions import Evaluator, ExhaustedError
from snugtune.doctor.python.library import Host
from snugtune.doctor.python.operators import LONGEST
from snugtune.doctor.values import Options, Passage, Place, Thing, scalar_of

_PROGRAM = re.compile(
    r"(?:.*[/\\])?(python[\d.]*|torchrun|deepspeed|accelerate|trl|axolotl|llamafactory-cli|%run)(?:\.exe)?"
)
_SUBCOMMAND = re.compile("sft|dpo|kto|grpo|rloo|reward|train")
_TRAINS = re.compile(rf"(?:{_SUBCOMMAND.pattern}|tune)$")
_TOOLS = ("trl", "axolotl", "llamafactory-cli")
_LAUNCHER_MODULES = {"torch.distributed.run": "torchrun", "torch.distributed.launch": "torchrun"}
_WRAPPERS = ("export", "env", "nohup", "time", "srun", "uv", "poetry", "exec", "sudo", "%env", "set")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]{0,200}))?\})")
_ARITHMETIC = re.compile(r"\$\(\(([\w $*/+()-]{1,200})\)\)")
_COMMAND = re.compile(r"""(?:[^;&'"]|&(?!&)|'[^']*'|"[^"]*"|['"])+""")
_ENDS = ("|", "||", "&")
# Characters in a line, and in all lines once their variables are expanded.
_MOST_LINE, _MOST_IN_ALL = 20_000, 300_000

Word = tuple[str, Place]


@dataclass
class Launch:
    """The last launch line that was found."""

    # Such as python, torchrun or trl; empty with no launch line.
    program: str = ""
    script: str = ""
    place: Place | None = None
    launcher_flags: Options = field(default_factory=Options)
    flags: Options = field(default_factory=Options)
    environment: Options = field(default_factory=Options)
    characters_read: int = 0


def read_shell(passage: Passage, launch: Launch) -> None:
    for words in _commands(passage, launch):
        while words and (words[0][0].rpartition("/")[2] in _WRAPPERS or _ASSIGNMENT.fullmatch(words[0][0])):
            word, place = words.pop(0)
            if assigned := _ASSIGNMENT.fullmatch(word):
                launch.environment.put(assigned[1], assigned[2][:LONGEST], place)
                continue
            # A wrapper has flags of its own.
            starts = (
                i for i, (each, _) in enumerate(words) if _PROGRAM.fullmatch(each) or _ASSIGNMENT.match(each)
            )
            del words[: next(starts, len(words))]
        if words and (program := _PROGRAM.fullmatch(words[0][0])):
            _read_launch(program[1], words, launch)


def _read_launch(program: str, words: list[Word], launch: Launch) -> None:
    texts = [word for word, _ in words]
    is_tool = program in _TOOLS and bool(_SUBCOMMAND.fullmatch("".join(texts[1:2])))
    if program == "llamafactory-cli":
        # It takes `key=value` after its config.
        words = [(f"--{word}" if _ASSIGNMENT.match(word) else word, place) for word, place in words]
    scripts = [i for i, word in enumerate(texts) if word.endswith(".py")]
    # `python -m` mostly runs something else, such as pip.
    modules = [i for i in range(1, len(texts)) if texts[i - 1] == "-m" and _TRAINS.search(texts[i])]
    if (at := 1 if is_tool else next(iter(scripts + modules), None)) is None:
        return
    before, after = _flags(words[1:at]), _flags(words[at + 1 :])
    program = next((_LAUNCHER_MODULES[word] for word in texts[:at] if word in _LAUNCHER_MODULES), program)
    program = "python" if program.startswith(("python", "%")) else program
    # A later line that merges or evaluates must not replace the one that trains.
    if len(after) >= len(launch.flags) or (program != "python" and launch.program == "python"):
        launch.program, launch.script, launch.place = program, texts[at], words[0][1]
        launch.launcher_flags, launch.flags = after if is_tool else before, after


def _flags(words: list[Word]) -> Options:
    given: dict[str, tuple[Place, list[str]]] = {}
    values: list[str] = []
    for word, place in words:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.lstrip("-").partition("=")
            values = [value] if equals else []
            given[name.replace("-", "_")] = place, values
        else:
            values.append(word)
    flags = Options()
    for name, (place, texts) in given.items():
        known = [Thing() if re.search(r"\$|^\{\w+\}$", text) else scalar_of(text) for text in texts]
        flags.put(name, True if not known else known if known[1:] else known[0], place)
    return flags


def _commands(passage: Passage, launch: Launch) -> Iterator[list[Word]]:
    """Lazily, since each line may set variables for the next."""
    words: list[Word] = []
    for number, line in _lines(passage.text):
        if not words:
            line = line.removeprefix("!").removeprefix("$ ")
        # A pasted command often loses its backslashes.
        if words and not (line.startswith("--") or words[-1][0] == "\\"):
            yield from _split(words)
            words, line = [], line.removeprefix("!").removeprefix("$ ")
        is_continued = line.endswith(("\\", " ^", " `"))
        starts = re.match(
            r"\S{0,200}(?:=|python|torchrun|deepspeed|accelerate|trl|axolotl|llamafactory)", line
        )
        if not (words or starts or line.partition(" ")[0].endswith((*_WRAPPERS, "%run"))):
            continue
        # Backslashes that are left belong to Windows paths.
        line = _expanded(line[: -1 if is_continued else None].replace("\\", "/"), launch.environment)
        launch.characters_read += len(line)
        if launch.characters_read > _MOST_IN_ALL:
            return
        try:
            found = shlex.split(line, comments=True)
        except ValueError:
            found = line.split()
        words += [(word, passage.at(number)) for word in (*found, *["\\"] * is_continued)]
    yield from _split(words)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered, with each of a line's commands by itself."""
    for number, line in enumerate(text.split("\n"), 1):
        commands = [] if line[_MOST_LINE:] or line.lstrip().startswith("#") else _COMMAND.findall(line)
        yield from ((number, command.strip(" \t&")) for command in commands or [""])


def _split(words: list[Word]) -> Iterator[list[Word]]:
    command: list[Word] = []
    for word, place in words:
        if word in _ENDS or re.match(r"[\d&]?>", word):
            yield command
            command = []
        elif word != "\\":
            command.append((word, place))
    yield command


def _expanded(line: str, variables: Options) -> str:
    def variable(match: re.Match[str]) -> str:
        return str(variables.get(match[1] or match[2]) or match[3] or match[0])

    def arithmetic(match: re.Match[str]) -> str:
        evaluator = Evaluator(Host())
        names = re.findall(r"\w+", match[1])
        evaluator.scope.update({name: scalar_of(variables[name]) for name in names if name in variables})
        try:
            tree = ast.parse(match[1].replace("$", "").replace("/", "//").strip(), mode="eval")
            result = evaluator.value(tree.body)
        except (SyntaxError, ExhaustedError, NotImplementedError):
            return "$"
        return str(result) if isinstance(result, int) else "$"

    return _VARIABLE.sub(variable, _ARITHMETIC.sub(arithmetic, line), count=64)[:_MOST_LINE]
