"""The data set entries of a config: Axolotl's and TRL's `datasets`, and LLaMA-Factory's `dataset_info.json`."""

import os
import re
from pathlib import Path
from typing import Any

from snugtune.doctor.script import Script
from snugtune.doctor.values import Options

_ON_HUB = re.compile(r"(?!data/)\w[\w-]*/[\w.-]+(?<!\.json)(?<!\.jsonl)(?<!\.csv)(?<!\.parquet)")


def take_entries(script: Script, flags: Options) -> None:
    if script.data and isinstance(flags.get("dataset_config"), str):
        name = f"{script.data[0]}:{flags['dataset_config']}"
        script.take("data", name, script.place("data"), "dataset_config")
    for key, setting in (("datasets", "data"), ("test_datasets", "eval_data")):
        if isinstance(entries := flags.get(key), list):
            sources = [_source(script, f"{key}[{n}]", each) for n, each in enumerate(entries)]
            script.take(setting, [name for each in sources for name in each], flags.places.get(key), key)


def take_named_sets(script: Script, flags: Options) -> None:
    for key, setting in (("dataset", "data"), ("eval_dataset", "eval_data")):
        given = flags.get(key)
        names = [str(each).strip() for each in given.split(",")] if isinstance(given, str) else []
        info = next((each for each in script.doings.dicts if _describes(each, names)), None)
        if names and flags.get("dataset_dir") == "ONLINE":
            script.take(setting, names, flags.places.get(key), key)
        elif names and info is not None:
            sources = [each for name in names for each in _source(script, name, info[name])]
            script.take(setting, sources, flags.places.get(key), key)
        elif names:
            script.unresolved[setting] = key, flags.places.get(key)


def _describes(info: Options, names: list[str]) -> bool:
    return all(isinstance(info.get(name), Options) for name in names)


def _source(script: Script, owner: str, entry: Any) -> list[Any]:
    """The files, or the name on the hub. What else the entry says is kept, to be listed if it is not carried over."""
    entry = Options().merge(entry if isinstance(entry, Options) else {})
    # Beside a name on the hub, `data_files` picks some of its files, and names none of the user's.
    files = None if _ON_HUB.fullmatch(str(entry.get("path"))) else entry.pop("data_files", None)
    source = files or entry.get("path") or entry.get("hf_hub_url")
    if isinstance(name := entry.get("file_name"), str) and (place := entry.places.get("file_name")):
        source = source or os.fspath(Path(place.file).parent / name)
    subset = entry.get("name") or entry.get("subset")
    columns = entry.get("columns") or entry.get("type")
    if isinstance(columns, Options):
        _take_columns(script, owner, columns := Options().merge(columns))
        entry.merge(columns, but=["prompt", "query", "response"])
        entry.pop("columns" if "columns" in entry else "type")
    elif columns == "completion" and script.response is None:
        # Axolotl trains on this column alone, whatever others the rows have.
        script.take("response", f"{{{entry.pop('field', None) or 'text'}}}", entry.places.get("type"))
    known = ["path", "hf_hub_url", "file_name", "name", "subset"]
    script.stated.merge(entry, but=known, prefix=owner)
    return source if isinstance(source, list) else [f"{source}:{subset}" if subset and source else source]


def _take_columns(script: Script, owner: str, columns: Options) -> None:
    """LLaMA-Factory's names for them. Its query follows its prompt on the next line."""
    fields = [columns.get(key) for key in ("prompt", "query", "response")]
    if script.objective == "pt":
        # In pretraining, the prompt column holds the text that is learned.
        fields = [None, None, fields[0]]
    prompt, query, response = (f"{{{each}}}" if isinstance(each, str) else "" for each in fields)
    wanted = {"prompt": prompt and f"{prompt}\\n{query}".removesuffix("\\n"), "response": response}
    for name, template in wanted.items():
        if template and getattr(script, name) in (None, template):
            script.take(name, template, columns.places.get(name))
        elif template:
            script.stated.put(f"{owner}.{name}", template, columns.places.get(name))
