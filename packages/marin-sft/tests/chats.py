"""Conversations to test with, and the chat template run as transformers runs it."""

import json
import re

from hypothesis import strategies as st
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from marin_sft import DELPHI_V0_CHAT_TEMPLATE
from small_tokenizers import MARKERS

FRAGMENTS = [
    "\n",
    "\n\n",
    " ",
    "  ",
    "\t",
    "\r\n",
    "a",
    "ab",
    " ab",
    ".",
    "user",
    "7",
    "é",
    "부산",
    "🙂",
    "<",
    "&'\"\\",
]
FRAGMENTS += ["<think>", "</think>", "{{ x }}", "|>"]
QUOTES = [*MARKERS, "<|end_of_text|>", "<|endoftext|>", "</s>", "<|reserved_special_token_7|>"]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def texts(quotes=False):
    fragments = st.sampled_from(FRAGMENTS)
    return st.lists(fragments | st.sampled_from(QUOTES) if quotes else fragments, max_size=5).map("".join)


def objects(text):
    scalars = st.sampled_from([None, True, 0, -3, 2.5, 1e22]) | text
    values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(text, scalars, max_size=2)
    return st.dictionaries(text, values, max_size=2)


def replies(text):
    """Assistant messages in the form that parsing gives."""
    calls = st.lists(st.builds(call, text.filter(bool), objects(text)), max_size=2)
    return st.builds(assistant, text, reasoning_content=text.map(lambda t: t.strip("\n")), tool_calls=calls)


def conversations(quotes=False):
    """Pairs of messages and tools, in every form that is accepted."""
    text = texts(quotes)
    content = text | st.none() | st.lists(text | text.map(lambda t: {"type": "text", "text": t}), max_size=2)
    function = st.fixed_dictionaries(
        {"name": text.filter(bool)}, optional={"arguments": st.none() | objects(text) | objects(text).map(json.dumps)}
    )
    calls = st.lists(function | function.map(lambda f: {"type": "function", "function": f}), max_size=2)
    marked = st.builds("{}<|start_think|>{}<|end_think|>{}".format, st.sampled_from(["", "\n "]), text, text)
    reply = st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": content},
        optional={"reasoning_content": st.none() | text, "tool_calls": st.none() | calls},
    )
    result = st.fixed_dictionaries({"role": st.just("tool"), "content": content | objects(text)})
    turns = st.lists(content.map(user) | reply | marked.map(assistant) | result, min_size=1, max_size=5)
    system = st.lists(content.map(lambda c: {"role": "system", "content": c}), max_size=1)
    return st.tuples(st.builds(list.__add__, system, turns), st.none() | st.lists(objects(text), max_size=2))


class _Generation(Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return nodes.CallBlock(self.call_method("_bracket"), [], [], body)

    def _bracket(self, caller):
        return f"\ue000{caller()}\ue001"


def _refuse(message):
    raise TemplateError(message)


_environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation])
_environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
_environment.globals["raise_exception"] = _refuse
_template = _environment.from_string(DELPHI_V0_CHAT_TEMPLATE)


def apply_template(messages, **options):
    """The text, and the parts of it that lie in generation blocks."""
    text = _template.render(messages=messages, **options)
    return re.sub("[\ue000\ue001]", "", text), re.findall("\ue000(.*?)\ue001", text, re.DOTALL)


def supervised(encoder, example):
    """Each run of supervised tokens, decoded."""
    runs = []
    for position in example.loss_weight.nonzero()[0]:
        if not example.loss_weight[position - 1]:
            runs.append([])
        runs[-1].append(example.tokens[position])
    return [encoder.decode(run) for run in runs]
