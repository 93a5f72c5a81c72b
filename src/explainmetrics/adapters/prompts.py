"""Tokenizing prompts, and separating what the user wrote, which is explained, from the chat template's own text."""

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

_PLACEHOLDER = "\ue000"  # a private-use character, which no template contains
_MAX_TURNS = 32
_ENTRIES = ("prompt", "answer", "context")


class Prompt(NamedTuple):
    """The full text that the model reads, and the character spans in it that are explained."""

    text: str
    parts: list[Span]
    has_template: bool

    def rationale_spans(self, rationale: Rationale) -> list[Span]:
        """Return a rationale's spans in ``text``. Its own offsets count from the start of the explained part."""
        if len(self.parts) > 1:
            return rationale.spans(self.text, has_offsets=False)
        ((start, stop),) = self.parts
        return [(start + first, start + last) for first, last in rationale.spans(self.text[start:stop])]


def read_entries(inputs: object) -> dict[str, Sequence[str]]:
    """Return the batch's ``prompt`` column, and its ``answer`` and ``context`` columns if it has them."""
    if isinstance(inputs, TextColumns) and len(inputs) == 2:
        return dict(zip(_ENTRIES, inputs, strict=False))
    given = inputs if isinstance(inputs, Mapping) else {"prompt": inputs}
    entries: dict[str, Any] = {key: [x] if isinstance(x, str) else x for key, x in given.items() if key in _ENTRIES}
    if "prompt" not in entries or not all(is_texts(x) and len(x) == len(entries["prompt"]) for x in entries.values()):
        raise ValueError(
            f"`Answer` needs a list of prompts, or a dict of lists under 'prompt', 'answer' and 'context'; got "
            f"{describe(inputs)}. A prompt is a string or a list of chat messages, so a single chat goes into a list "
            "of its own. The others are strings. Give chats as a whole dict or a `datasets.Dataset`, since a "
            "DataLoader takes their messages apart, and a DataFrame as `frame.to_dict('list')`."
        )
    others = [key for key in given if key not in _ENTRIES]
    if others and "answer" not in entries:
        raise ValueError(
            f"The batch has no 'answer', and its entry {others[0]!r} may be it. Rename that, or leave it out to "
            "explain the model's own answers."
        )
    return entries


def rendered(tokenizer: Any, entries: Mapping[str, Sequence[str]]) -> list[Prompt]:
    """Return each sample's prompt, with the chat template applied to chats, and narrowed to its context if given."""
    prompts = [
        _prompt_from_chat(tokenizer, x) if isinstance(x, Chat) else _prompt_from_text(tokenizer, x)
        for x in entries["prompt"]
    ]
    return list(map(_narrow_to_context, prompts, entries["context"])) if "context" in entries else prompts


def tokenized(tokenizer: Any, prompts: Sequence[Prompt]) -> Tokens:
    """Tokenize the prompts without truncation. Pad on the right, where a causal model cannot attend to it."""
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
    """Build tokens from prompt ids, by decoding and tokenizing them again to recover words and any chat template.

    If the round trip gives other ids, each token counts as a word, and all but the special tokens are features.
    """
    texts, words, features = [], [], []
    for ids in rows:
        prompts = [
            _prompt_from_text(tokenizer, tokenizer.decode(ids, skip_special_tokens=skip)) for skip in (False, True)
        ]
        candidates = (tokenized(tokenizer, [prompt]) for prompt in prompts if prompt.text.strip())
        match = next((x for x in candidates if x.inputs["input_ids"][0].tolist() == ids), None)
        ordinary = ~are_special(torch.tensor(ids, device="cpu"), tokenizer)
        texts.append(prompts[0].text if match is None else match.texts[0])
        words.append((ordinary.cumsum(0) - 1).where(ordinary, -1) if match is None else match.inputs["word_ids"][0])
        features.append(ordinary if match is None else match.features[0])
    inputs = {
        "input_ids": padded(rows, tokenizer.pad_token_id or 0, None),
        "attention_mask": padded([[1] * len(ids) for ids in rows], 0, None),
        "word_ids": pad_sequence(words, batch_first=True, padding_value=-1),
    }
    return Tokens(inputs, texts, None, pad_sequence(features, batch_first=True))


def _prompt_from_text(tokenizer: Any, text: str) -> Prompt:
    """Use a string as it is. If it is an already rendered chat, of any number of turns, explain only the messages."""
    special_tokens = [x.content for x in tokenizer.added_tokens_decoder.values() if x.special and x.content in text]
    count = sum(map(text.count, special_tokens)) if getattr(tokenizer, "chat_template", None) else 0
    for turns, first in product(range(min(count, _MAX_TURNS)), ([], ["system"])):
        pattern = _pattern(tokenizer, [{"role": x} for x in (*first, *["user", "assistant"] * turns, "user")])
        match = pattern and pattern.fullmatch(text)
        if match and not any(token in part for token in special_tokens for part in match.groups()):
            return Prompt(text, list(match.regs[1:]), True)
    return Prompt(text, [(0, len(text))], False)


def _prompt_from_chat(tokenizer: Any, chat: Chat) -> Prompt:
    """Apply the chat template, and locate the messages in the result."""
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
    """Return a regex for the rendered chat template, with a group for each message's content.

    Returns None if the template drops the contents or rejects the messages, as some do with a system turn.
    """
    placeholders = [{**message, "content": _PLACEHOLDER} for message in messages]
    try:
        text = tokenizer.apply_chat_template(placeholders, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return None
    return (
        re.compile("(.*?)".join(map(re.escape, text.split(_PLACEHOLDER))), re.DOTALL) if _PLACEHOLDER in text else None
    )


def _narrow_to_context(prompt: Prompt, context: str) -> Prompt:
    """Restrict the explained part to ``context``, which must occur in it exactly once."""
    pattern = re.compile(re.escape(context.strip()))
    matches = [match.span() for part in prompt.parts for match in pattern.finditer(prompt.text, *part)]
    if len(matches) != 1:
        raise ValueError(
            f"A 'context' must occur in its prompt exactly once, and {context[:60]!r} occurs {len(matches)} times. "
            "Put it into the prompt as the model should read it."
        )
    start = matches[0][0] - (len(context) - len(context.lstrip()))  # its spans count from its own start
    return prompt._replace(
        parts=[(start, start + len(context)) if prompt.text.startswith(context, start) else matches[0]]
    )
