"""Python's cycle collector, which walks every object of torch and transformers each time that it runs in full."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# With fewer new modules than this, the libraries had been imported already and there is nothing to gain.
_MANY_MODULES = 200
_is_our_process = False


def own_the_process() -> None:
    """For the command line, in which whatever is imported lives to the end."""
    global _is_our_process
    _is_our_process = True


@contextmanager
def importing() -> Iterator[None]:
    """Moves new imports past the young generations, whose passes over them take a fifth of a second each."""
    modules = len(sys.modules)
    with collector_paused():
        yield
        if len(sys.modules) > modules + _MANY_MODULES and (_is_our_process or not gc.get_freeze_count()):
            gc.freeze()
            if not _is_our_process:
                gc.unfreeze()


@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def old_objects_spared() -> Iterator[None]:
    """Inside it the collector looks only at new objects. If the program has frozen objects itself, it does nothing."""
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
