import json
import re
import shlex

import pytest

from snugtune.data.reading.source import open_source
from snugtune.spec.errors import InputError


@pytest.fixture
def save(tmp_path):
    """Write bytes, text, or a list of rows as JSON Lines, and give the path."""

    def save(name, content, encoding="utf-8"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return str(path)

    return save


@pytest.fixture(scope="session")
def texts():
    """Each record's text, or the contents of its turns."""

    def texts(data, **options):
        source = open_source(str(data), **options) if not hasattr(data, "records") else data
        return [
            record.text or tuple(turn["content"] for turn in record.messages) for record in source.records()
        ]

    return texts


@pytest.fixture(scope="session")
def refusal(texts):
    def refusal(data, **options):
        with pytest.raises(InputError) as caught:
            texts(data, **options)
        assert caught.value.fix
        return caught.value

    return refusal


@pytest.fixture(scope="session")
def pasted():
    """The options that a shell would make of the flags at the end of a fix."""

    def pasted(fix):
        flags = re.search(r"--(prompt|response) \".*", fix)[0]
        assert not set(flags) & set("$`!%")
        words = shlex.split(flags)
        return {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}

    return pasted
