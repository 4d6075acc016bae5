import os

import pytest

from snugtune import InputError
from snugtune.inference.export.gguf.llama_cpp import LlamaCpp


@pytest.fixture(scope="session")
def cannot_be_had():
    """Skips on a developer's machine. In CI it fails, since a skip there would hide that nothing is proven."""
    return pytest.fail if os.environ.get("SNUGTUNE_TESTS_NEED_PROGRAMS") else pytest.skip


@pytest.fixture(scope="session")
def llama_cpp(private_cache, cannot_be_had):
    """Found or fetched, as an export does it."""
    found = LlamaCpp(None, lambda *_, **__: None)
    try:
        for name in "llama-server", "llama-completion", "llama-quantize":
            found.program(name)
        assert found.checkout.is_dir()
    except InputError as error:
        cannot_be_had(f"needs llama.cpp: {error.message} {error.fix}")
    return found
