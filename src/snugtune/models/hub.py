"""Keeping the Hugging Face libraries quiet."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from snugtune.models.hub_kernels import no_hub_kernels

DOWNLOAD_AGAIN = "Download or save the model again."


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences advice meant for the libraries' own users, and restores the caller's settings afterwards."""
    loggers = [
        logging.getLogger(name) for name in ("transformers", "huggingface_hub", "bitsandbytes", "torch")
    ]
    transformers.logging.get_verbosity()  # The first call sets the library's level, over ours.
    levels = [logger.level for logger in loggers]
    had_bars = transformers.logging.is_progress_bar_enabled()
    with warnings.catch_warnings(), no_hub_kernels():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        # It logs a traceback for each operation that cannot be traced, and raises the error as well.
        loggers.append(tracing := logging.getLogger("torch._subclasses.fake_tensor"))
        levels.append(tracing.level)
        tracing.setLevel(logging.CRITICAL)
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
            if had_bars:
                transformers.logging.enable_progress_bar()
