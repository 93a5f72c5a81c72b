"""Tokenizers over a few words, which need no download."""

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_SENTENCE = "_ . ? a the cat dog sat ran on mat far away who where is user system assistant be brief ##s"
WORDS = _SENTENCE.split()
TEXTS = ["The cats sat on a mat.", "A dog ran.", "Who ran far away?", "The dog is on the mat."]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES["initializer_range"] = 0.3
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<start>system be brief<end>{% endif %}"
    "{% for x in messages %}<start>{{ x.role }} {{ x.content }}<end>{% endfor %}<start>assistant "
)


def _tokenizer(special, frame, **names):
    inner = Tokenizer(
        models.WordPiece({word: number for number, word in enumerate(special + WORDS)}, unk_token="<unk>")
    )
    inner.normalizer, inner.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    inner.add_special_tokens(special)
    if frame:
        marks = [(word, number) for number, word in enumerate(special)]
        inner.post_processor = processors.TemplateProcessing(frame, f"{frame} $B </s>", marks)
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", model_input_names=inputs, **names)


def roberta_tokenizer():
    names = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
    return _tokenizer(["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "<s> $A </s>", **names)


def t5_tokenizer():
    return _tokenizer(["<pad>", "</s>", "<unk>"], "$A </s>", pad_token="<pad>", eos_token="</s>")


def chat_tokenizer():
    """It pads with the end of a turn, as SmolLM2's does."""
    return _tokenizer(["<unk>", "<start>", "<end>"], None, pad_token="<end>", eos_token="<end>", chat_template=TEMPLATE)
