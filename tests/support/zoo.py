"""Small real architectures with seeded weights, and for each of their blocks what its axes are known to hold."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf
from torch import nn

TEXT = {"vocab_size": 50, "num_labels": 3, "initializer_range": 0.3}
ENCODER = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
REFUSED = "refused"  # a block whose rows are not samples


@dataclass
class Animal:
    """``blocks`` maps a layer to the axis of its samples and that of its channels."""

    build: Callable
    blocks: dict
    shape: tuple = ()  # of a sample, if it is not text
    padding: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        return self.build().eval()

    def samples(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        if self.shape:
            return list(torch.randn(count, *self.shape, generator=generator) + seed / 4)
        lengths = torch.randint(3, 10, (count,), generator=generator)
        return [torch.randint(3 + 5 * seed, 50, (length,), generator=generator) for length in lengths]

    def collate(self, samples, length=None):
        return torch.stack(samples) if self.shape else pad(samples, length, **self.padding)


def pad(samples, length=None, *, pad_id=0, left=False):
    length = length or max(map(len, samples))
    ids = torch.stack(
        [nn.functional.pad(x, (length - len(x), 0) if left else (0, length - len(x)), value=pad_id) for x in samples]
    )
    inputs = {"input_ids": ids, "attention_mask": (ids != pad_id).long()}
    if left:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return inputs


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 12), nn.LSTM(12, 6, batch_first=True, bidirectional=True)
        self.unpacked, self.out = nn.Dropout(), nn.Linear(12, 3)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(input_ids), lengths, True, enforce_sorted=False)
        hidden, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.out(self.unpacked(hidden).sum(1).tanh())


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(50, 12), nn.Linear(12, 3)
        layer = nn.TransformerEncoderLayer(12, 2, 16)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(self.embed(input_ids.T), src_key_padding_mask=attention_mask == 0)
        return self.out((hidden * attention_mask.T[..., None]).sum(0).tanh())


def convolutions(kind, pool):
    body = [kind(3, 6, 3, padding=1), nn.GELU(), kind(6, 6, 3, padding=1), nn.Tanh()]
    return nn.Sequential(*body, pool(2), nn.Flatten(), nn.LazyLinear(3))


def bert(attention):
    config = hf.BertConfig(**TEXT, **ENCODER, attn_implementation=attention)
    parts = ["embeddings", "encoder.layer.0", "encoder.layer.0.attention.self", "encoder.layer.0.intermediate"]
    return Animal(lambda: hf.BertForSequenceClassification(config), {f"bert.{part}": (0, 2) for part in parts})


def gpt2(left):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = hf.GPT2Config(**TEXT, **ids, n_embd=12, n_layer=2, n_head=2, n_positions=32)
    blocks = {f"transformer.{part}": (0, 2) for part in ("wte", "drop", "h.0", "h.0.attn", "h.0.mlp.act", "h.1")}
    return Animal(lambda: hf.GPT2ForSequenceClassification(config), blocks, padding={"left": left})


def longformer():
    config = hf.LongformerConfig(**TEXT, **ENCODER, attention_window=4, max_position_embeddings=34)
    blocks = {f"longformer.{part}": (0, 2) for part in ("embeddings", "encoder.layer.0", "encoder")}
    blocks["longformer.encoder.layer.0.attention.self.query"] = (1, 2)
    return Animal(lambda: hf.LongformerForSequenceClassification(config), blocks, padding={"pad_id": 1})


def images(config, stages):
    """``stages`` maps a block's class to its axes, since transformers' releases name the blocks differently."""

    def build():
        return hf.AutoModelForImageClassification.from_config(config)

    with torch.device("meta"):
        kinds = {name: type(module).__name__ for name, module in build().named_modules()}
    blocks = {name: stages[kind] for name, kind in kinds.items() if kind in stages}
    assert set(stages) <= set(kinds.values())
    return Animal(build, blocks, (3, 16, 16))


IMAGE = {"image_size": 16, "num_labels": 3, "initializer_range": 0.3}
ZOO = {
    "BERT": bert("sdpa"),
    "BERT, eager attention": bert("eager"),
    "GPT-2, right padding": gpt2(left=False),
    "GPT-2, left padding": gpt2(left=True),
    "Longformer": longformer(),
    # 16 patches and 16 channels.
    "ViT": images(
        hf.ViTConfig(**IMAGE, **ENCODER | {"hidden_size": 16}, patch_size=4),
        {"Conv2d": (0, 1), "ViTPatchEmbeddings": (0, 2), "ViTEmbeddings": (0, 2), "ViTLayer": (0, 2)},
    ),
    "Swin": images(
        hf.SwinConfig(**IMAGE, patch_size=1, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
        {"SwinEmbeddings": (0, 2), "SwinLayer": (0, 2), "SwinStage": (0, 2), "SwinAttention": REFUSED},
    ),
    # 4 channels on a grid of 4 x 4 in the first stage.
    "ConvNeXt": images(
        hf.ConvNextConfig(**IMAGE, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], layer_scale_init_value=1.0),
        {"ConvNextEmbeddings": (0, 1), "ConvNextLayer": (0, 1), "ConvNextStage": (0, 1), "GELUActivation": (0, 3)},
    ),
    "LSTM": Animal(Recurrent, {"embed": (0, 2), "unpacked": (0, 2)}),
    "tokens first": Animal(
        TokensFirst, dict.fromkeys(["embed", "encoder.layers.0", "encoder.layers.1.linear1", "encoder"], (1, 2))
    ),
    # Every axis has 6 entries.
    "Conv1d": Animal(lambda: convolutions(nn.Conv1d, nn.MaxPool1d), dict.fromkeys("0134", (0, 1)), (3, 6)),
    "Conv3d": Animal(lambda: convolutions(nn.Conv3d, nn.AvgPool3d), dict.fromkeys("0134", (0, 1)), (3, 6, 6, 6)),
}
