import pytest

import snugtune


@pytest.fixture(scope="session")
def chat_run(tiny_model, tmp_path_factory):
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{n}?"},
                {"role": "assistant", "content": f"It is {n + 1}."},
            ]
        }
        for n in range(30)
    ]
    return snugtune.train(
        tiny_model("llama"), rows, max_steps=12, lr=0.02, out=tmp_path_factory.mktemp("chat")
    )
