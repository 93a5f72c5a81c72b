"""Prompts as tokens, of which only what the user wrote is explained: never a chat template's own words."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence

from explainmetrics.adapters.answer_tokens import padded
from explainmetrics.adapters.tokens import Tokens, located
from explainmetrics.core.checks import describe
from explainmetrics.data.rationales import Rationale, Span
from explainmetrics.data.texts import Chat, TextColumns, is_texts
from explainmetrics.model.probing.vocabulary import are_special

_HOLE = "\ue000"  # a character for private use, which no template has
_MOST_TURNS = 32
_ENTRIES = ("prompt", "answer", "context")


class Prompt(NamedTuple):
    """What the model reads, and the parts of it that are explained."""

    text: str
    parts: list[Span]
    has_template: bool

    def marked_by(self, rationale: Rationale) -> list[Span]:
        """Character spans count from the start of the explained part."""
        if len(self.parts) > 1:
            return rationale.spans(self.text, has_offsets=False)
        ((start, stop),) = self.parts
        return [(start + first, start + last) for first, last in rationale.spans(self.text[start:stop])]


def read_entries(inputs: object) -> dict[str, Sequence[str]]:
    """The ``prompt`` of each sample, and its ``answer`` and ``context`` if there are any."""
    if isinstance(inputs, TextColumns) and len(inputs) == 2:
        return dict(zip(_ENTRIES, inputs, strict=False))
    given = inputs if isinstance(inputs, Mapping) else {"prompt": inputs}
    entries: dict[str, Any] = {key: [x] if isinstance(x, str) else x for key, x in given.items() if key in _ENTRIES}
    if "prompt" not in entries or not all(is_texts(x) and len(x) == len(entries["prompt"]) for x in entries.values()):
        raise ValueError(
            f"`Answer` needs a list of prompts, or a dict of lists under 'prompt', 'answer' and 'context'; got "
            f"{describe(inputs)}. A prompt is a string or a list of chat messages, and the others are strings. Give "
            "chats as a whole dict or a `datasets.Dataset`, since a DataLoader takes their messages apart, and a "
            "DataFrame as `frame.to_dict('list')`."
        )
    others = [key for key in given if key not in _ENTRIES]
    if others and "answer" not in entries:
        raise ValueError(
            f"The batch has no 'answer', and its entry {others[0]!r} may be it. Rename that, or leave it out to "
            "explain the model's own answers."
        )
    return entries


def rendered(tokenizer: Any, entries: Mapping[str, Sequence[str]]) -> list[Prompt]:
    prompts = [_of_chat(tokenizer, x) if isinstance(x, Chat) else _of_text(tokenizer, x) for x in entries["prompt"]]
    return list(map(_narrowed, prompts, entries["context"])) if "context" in entries else prompts


def tokenized(tokenizer: Any, prompts: Sequence[Prompt]) -> Tokens:
    """Padded on the right, where no causal model can see it. Nothing is cut."""
    if not tokenizer.is_fast:
        raise ValueError("`Answer` needs each token's place in its text. Load the tokenizer with `use_fast=True`.")
    encodings = [tokenizer(x.text, add_special_tokens=not x.has_template, verbose=False).encodings[0] for x in prompts]
    rows, texts = [x.ids for x in encodings], [x.text for x in prompts]
    if not all(map(len, rows)):
        raise ValueError("A prompt is empty, so nothing comes before its answer. Leave it out.")
    ids = padded(rows, tokenizer.pad_token_id or 0, None)
    words, spans = located(encodings, [texts])
    real = padded([[1] * len(row) for row in rows], 0, None)
    ordinary = (words >= 0) & ~are_special(ids, tokenizer)
    tokens = Tokens({"input_ids": ids, "attention_mask": real, "word_ids": words}, texts, spans, ordinary)
    return tokens._replace(features=tokens.within([x.parts for x in prompts]))


def tokens_of_ids(tokenizer: Any, rows: Sequence[list[int]]) -> Tokens:
    """Tokenize the decoded prompts again, which shows their words and any chat template.

    Where that gives other ids, each token is a word of its own, and all but the special ones are features.
    """
    texts, words, features = [], [], []
    for ids in rows:
        prompts = [_of_text(tokenizer, tokenizer.decode(ids, skip_special_tokens=skip)) for skip in (False, True)]
        found = (tokenized(tokenizer, [prompt]) for prompt in prompts if prompt.text.strip())
        same = next((x for x in found if x.inputs["input_ids"][0].tolist() == ids), None)
        ordinary = ~are_special(torch.tensor(ids, device="cpu"), tokenizer)
        texts.append(prompts[0].text if same is None else same.texts[0])
        words.append((ordinary.cumsum(0) - 1).where(ordinary, -1) if same is None else same.inputs["word_ids"][0])
        features.append(ordinary if same is None else same.features[0])
    inputs = {
        "input_ids": padded(rows, tokenizer.pad_token_id or 0, None),
        "attention_mask": padded([[1] * len(ids) for ids in rows], 0, None),
        "word_ids": pad_sequence(words, batch_first=True, padding_value=-1),
    }
    return Tokens(inputs, texts, None, pad_sequence(features, batch_first=True))


def _of_text(tokenizer: Any, text: str) -> Prompt:
    """A string is read as it is. It may have been through the template already, with any number of turns."""
    marks = [x.content for x in tokenizer.added_tokens_decoder.values() if x.special and x.content in text]
    count = sum(map(text.count, marks)) if getattr(tokenizer, "chat_template", None) else 0
    for turns, first in product(range(min(count, _MOST_TURNS)), ([], ["system"])):
        pattern = _pattern(tokenizer, [{"role": x} for x in (*first, *["user", "assistant"] * turns, "user")])
        match = pattern and pattern.fullmatch(text)
        if match and not any(mark in part for mark in marks for part in match.groups()):
            return Prompt(text, list(match.regs[1:]), True)
    return Prompt(text, [(0, len(text))], False)


def _of_chat(tokenizer: Any, chat: Chat) -> Prompt:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("The tokenizer has no chat template. Give the prompts as strings.")
    text = tokenizer.apply_chat_template(chat.messages, tokenize=False, add_generation_prompt=True)
    pattern = _pattern(tokenizer, chat.messages)
    if pattern is None or (match := pattern.fullmatch(text)) is None:
        raise ValueError(
            "The chat template's own words depend on the messages, so they cannot be told apart. Give the rendered "
            "string as the prompt, and the part to explain as its 'context'."
        )
    return Prompt(text, list(match.regs[1:]), True)


def _pattern(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> re.Pattern[str] | None:
    """The template around holes in place of the messages. Some templates refuse a system's turn."""
    holed = [{**message, "content": _HOLE} for message in messages]
    try:
        text = tokenizer.apply_chat_template(holed, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return None
    return re.compile("(.*?)".join(map(re.escape, text.split(_HOLE))), re.DOTALL) if _HOLE in text else None


def _narrowed(prompt: Prompt, context: str) -> Prompt:
    pattern = re.compile(re.escape(context.strip()))
    found = [match.span() for part in prompt.parts for match in pattern.finditer(prompt.text, *part)]
    if len(found) != 1:
        raise ValueError(
            f"A 'context' must stand in its prompt exactly once, and {context[:60]!r} does {len(found)} times. Put it "
            "into the prompt as the model should read it."
        )
    start = found[0][0] - (len(context) - len(context.lstrip()))  # its spans count from its own start
    return prompt._replace(
        parts=[(start, start + len(context)) if prompt.text.startswith(context, start) else found[0]]
    )
