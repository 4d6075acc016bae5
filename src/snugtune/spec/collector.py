"""Python's cycle collector, which walks every object of torch and transformers each time that it runs in full."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Fewer new modules than this are not worth sparing, and tell that the libraries were there already.
_MANY_MODULES = 200
_is_our_process = False


def own_the_process() -> None:
    """For the command line, in which whatever is imported lives to the end."""
    global _is_our_process
    _is_our_process = True


@contextmanager
def importing() -> Iterator[None]:
    """The libraries' objects skip the young generations, each of which would take a fifth of a second over them."""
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
    """It looks only at what is made meanwhile. A program that has frozen objects itself keeps them so."""
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
