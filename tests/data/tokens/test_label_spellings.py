"""A label is held to the very tokens that training gave it, under every published template."""

import pytest
from published_templates import TEMPLATES, with_template
from tiny import byte_tokenizer

from snugtune.data.prompting import Prompter
from snugtune.data.tokens.chat_format import ChatFormat


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_labels_spelling_is_the_trained_one_and_reads_back(name):
    tokenizer = with_template(byte_tokenizer(False), name)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    prompter = Prompter(tokenizer, is_seq2seq=False)
    texts = {"system": "Sort these.", "user": "My card is gone.\n", "assistant": "card_lost"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    marked = ChatFormat(prompter.encoder).marked_texts(messages, (), lambda *_: None)
    [(ids, [span])] = prompter.encoder.encode_marked(marked)
    assert prompter.answer_ids("card_lost") == list(ids[slice(*span)])
    assert "\n".join(prompter.read(prompter.answer_ids("card_lost"))).strip() == "card_lost"
