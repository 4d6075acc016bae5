"""Rendering runs as one page that needs no network and no script, and writing it."""

import contextlib
import functools
import os
from pathlib import Path, PurePath

import jinja2
from markupsafe import Markup

from snugtune.reports import scores, verdict
from snugtune.reports.paths import ShortPaths
from snugtune.reports.record import Run, differences
from snugtune.spec.errors import InputError
from snugtune.spec.sweep import SweepResult, settings_text
from snugtune.spec.text import setting_text, with_escapes_visible
from snugtune.spec.units import format_duration, format_size, sizes_apart

FORMAT_VERSION = 1
_MARK = b'<meta name="generator" content="snugtune'


def write_page(runs: list[Run], path: Path, sweep: SweepResult | None = None) -> None:
    """Replaces an earlier report, and no other file."""
    # Imported only now, so that a notebook's live progress does not load the plotting library.
    from snugtune.reports.charts import charts

    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    paths = ShortPaths(runs)
    runs = [paths.of_run(run) for run in runs]
    try:
        if not _may_replace(path):
            raise InputError(f"{path} exists, and is not a report of snugtune's.", "Give another --out.")
        page = template("page.html.jinja").render(
            runs=runs, charts=charts(runs), differences=differences(runs), short=paths.in_text, sweep=sweep
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(page, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.", "Give another --out.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(256)
    return not start or _MARK in start


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snugtune.reports", "templates"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else with_escapes_visible(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": format_duration,
        "last_part": lambda path: PurePath(path).name,
        "size": format_size,
        "setting": setting_text,
        "settings": settings_text,
    }
    environment.globals |= {
        "format_version": FORMAT_VERSION,
        "sizes_apart": sizes_apart,
        **{each: getattr(verdict, each) for each in ("verdict", "outlook", "figures")},
        **{each: getattr(scores, each) for each in ("all_score_rows", "details", "by_label")},
    }
    return environment.get_template(name)
