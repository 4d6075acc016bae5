"""What the data layer must know about a model, read from its config alone."""

from typing import Any

from snugtune.spec.base import Spec


class ModelFacts(Spec):
    model_type: str
    is_seq2seq: bool
    # Rows of the embedding. It may exceed the tokenizer's size, and is never grown.
    vocab_size: int
    # The longest input that the model was built for, or None with T5's relative positions.
    max_positions: int | None = None
    # True where positions are a learned table, so that a longer input cannot run at all.
    positions_are_learned: bool = False
    # The ids at which the published model stops, from its config and its generation config.
    end_ids: tuple[int, ...] = ()
    # Those of them that its makers chose, as against the default of its kind of config.
    chosen_end_ids: tuple[int, ...] = ()

    def room_to_answer(self, prompt_length: Any) -> Any:
        """For one length or an array of them. Only a learned table of positions has a hard end."""
        if not (self.positions_are_learned and self.max_positions):
            return 2**62
        return self.max_positions - (1 if self.is_seq2seq else prompt_length)
