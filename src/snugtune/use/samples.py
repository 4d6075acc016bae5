"""A few held-out prompts answered greedily, to show the model before and after."""

from dataclasses import dataclass

import numpy as np
import transformers

from snugtune.data.corpus import Corpus
from snugtune.data.packing import Ints
from snugtune.models.network import Network
from snugtune.use.evaluate import evaluating

_SAMPLES, _MOST_PROMPT_TOKENS, _MOST_ANSWER_TOKENS = 3, 192, 64
MOST_SAMPLE_TOKENS = _MOST_PROMPT_TOKENS + _MOST_ANSWER_TOKENS


@dataclass(frozen=True)
class Question:
    prompt: Ints
    answer: Ints


def choose_questions(corpus: Corpus) -> list[Question]:
    """The first examples that have a short prompt, each up to the end of its first answer."""
    questions = []
    for index in range(len(corpus)):
        ids, trained = corpus.example(index)
        start = int(np.argmax(trained))
        length = int(np.argmin(np.append(trained[start:], False)))
        # A document is trained from its second token, and asks nothing.
        if 1 < start <= _MOST_PROMPT_TOKENS:
            questions.append(
                Question(ids[:start].astype(np.int64), ids[start : start + length].astype(np.int64))
            )
        if len(questions) == _SAMPLES:
            break
    return questions


def answer(
    network: Network, question: Question, stop_ids: tuple[int, ...], max_positions: int | None
) -> list[int]:
    model, prompt = network.model, network.kit.device.put(question.prompt[None])
    is_seq2seq = model.config.is_encoder_decoder
    room = (max_positions or MOST_SAMPLE_TOKENS) - (1 if is_seq2seq else len(question.prompt))
    settings = transformers.GenerationConfig(
        max_new_tokens=min(_MOST_ANSWER_TOKENS, 2 * len(question.answer), room),
        do_sample=False,
        num_beams=1,
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
        decoder_start_token_id=getattr(model.config, "decoder_start_token_id", None),
    )
    with evaluating(network):
        output = model.generate(
            prompt, attention_mask=prompt.new_ones(prompt.shape), generation_config=settings
        )
    return output[0, 1 if is_seq2seq else len(question.prompt) :].tolist()
