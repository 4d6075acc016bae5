"""Chat templates for models that have none. They use no token that the model has not been trained on."""

import json

from snugtune.data.tokens.encoder import Encoder

# Each label ends in a newline, which tokenizers keep apart from the answer's first word.
_PLAIN_CHAT = """\
{%- if tools -%}
    {{- 'Tools:\\n' -}}
    {%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
{%- endif -%}
{%- for message in messages -%}
    {%- if not loop.first -%}{{- '\\n' -}}{%- endif -%}
    {{- message['role'] | capitalize -}}{{- ':\\n' -}}
    {%- if message['reasoning_content'] -%}
        {{- '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' -}}
    {%- endif -%}
    {{- message['content'] or '' -}}
    {%- for call in message['tool_calls'] or [] -%}
        {%- set function = call['function'] or call -%}
        {%- if message['content'] or not loop.first -%}{{- '\\n' -}}{%- endif -%}
        {{- '<tool_call>' -}}
        {{- {'name': function['name'], 'arguments': function['arguments'] or {} } | tojson -}}
        {{- '</tool_call>' -}}
    {%- endfor -%}
    {%- if message['role'] == 'assistant' -%}{{- eos_token -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '\\nAssistant:\\n' -}}{%- endif -%}
"""

# Turns are joined by spaces, since T5 has no newline. A lone question gets no labels.
SOURCE_TEXT = """\
{%- if messages | rejectattr('role', 'in', ['system', 'user']) | list -%}
    {%- for message in messages -%}
        {{- message['role'] | capitalize -}}{{- ': ' + message['content'] + ' ' -}}
    {%- endfor -%}
    {{- 'Assistant:' -}}
{%- else -%}
    {{- messages | map(attribute='content') | join(' ') -}}
{%- endif -%}
"""


def plain_chat_template(encoder: Encoder) -> str:
    """For a causal model: labelled turns, each answer closed by the model's own end token."""
    return _writing(encoder, encoder.frame()[0]) + _PLAIN_CHAT


def source_template(encoder: Encoder) -> str:
    """For an encoder-decoder: the encoder's input for the next answer."""
    before, after = encoder.frame()
    return _writing(encoder, before) + SOURCE_TEXT + _writing(encoder, after)


def _writing(encoder: Encoder, ids: list[int]) -> str:
    """Jinja that writes these tokens, since `apply_chat_template` adds none of its own."""
    text = "".join(encoder.tokenizer.convert_ids_to_tokens(ids))
    return "{{- " + json.dumps(text, ensure_ascii=False) + " -}}\n" if text else ""
