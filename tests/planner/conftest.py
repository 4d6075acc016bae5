import json

import pytest


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    def make(config):
        folder = tmp_path_factory.mktemp("shape")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make
