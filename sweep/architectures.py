"""The architectures, with random weights, and what their authors' code says about each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import timm
import torch
import torchvision.models as tv
import transformers as hf
from torch import nn

CLASSES, PAD, UNKNOWN, END = 3, 0, 3, 2
WIDE, SQUARE = (3, 64, 96), (3, 64, 64)


@dataclass
class Architecture:
    """
    Attributes:
        shape: One sample's, padded. A text's is its number of tokens.
        layer: Where Grad-CAM belongs, and where the CAV is fitted. Its output has `channels` on that axis.
        special: How many class tokens and the like come first there.
        grid: How the other positions lie, if they are listed flat.
        lay: Takes `(B, *positions)` to the order of the input's axes.
        averaged: The input's channel axis, if it is an image's.
        broadcast: The input's axes that a map at the layer does not resolve.
        embeddings: A text model's, where its saliency is taken.
        lengths: Makes the keywords that mark the real positions, from `(B, T)` flags.
    """

    build: Callable
    shape: tuple
    layer: str
    channels: int = 1
    special: int = 0
    grid: tuple = ()
    lay: Callable = lambda maps: maps
    averaged: int | None = 1
    broadcast: tuple = (1,)
    key: str | None = None
    embeddings: str | None = None
    lengths: Callable | None = None
    options: dict = field(default_factory=dict)


def vision(name, layer, shape=WIDE, build=None, **facts):
    return Architecture(lambda: tv.get_model(name, num_classes=CLASSES, **(build or {})), shape, layer, **facts)


def of_timm(name, layer, shape=WIDE, build=None, **facts):
    return Architecture(lambda: timm.create_model(name, num_classes=CLASSES, **(build or {})), shape, layer, **facts)


def of_hub(kind, config, shape, layer, key, **facts):
    def build():
        model = getattr(hf, kind)
        return model(model.config_class(**{"num_labels": CLASSES, **config}))

    return Architecture(build, shape, layer, key=key, **facts)


def with_mask(real):
    return {"attention_mask": real.long()}


def text(name, config, embeddings, layer, **facts):
    config = {"vocab_size": 60, "pad_token_id": PAD, "initializer_range": 0.2, **config}
    facts = {"channels": 2, "averaged": None, "broadcast": (), "lengths": with_mask, **facts}
    return of_hub(f"{name}ForSequenceClassification", config, (12,), layer, "input_ids", embeddings=embeddings, **facts)


def tokens(special, *grid):
    return {"channels": 2, "special": special, "grid": grid}


class Speech(nn.Module):
    """A recurrent classifier that takes its last real step, as many recipes do."""

    def __init__(self):
        super().__init__()
        self.front, self.memory, self.head = nn.Linear(5, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, CLASSES)

    def forward(self, x, frames):
        return self.head(self.memory(self.front(x).tanh())[0][torch.arange(len(x)), frames - 1])


BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**BLOCKS, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": END}
PATCHES = {**BLOCKS, "image_size": 64, "patch_size": 16, "initializer_range": 0.1}
SMALL = {"img_size": WIDE[1:], "depth": 3}
STAGES = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": [4, 4]}
WAVES = {**BLOCKS, "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "classifier_proj_size": 16, "initializer_range": 0.2}
SOUND = {"channels": 2, "averaged": None, "broadcast": ()}
SERIES = {"num_input_channels": 3, "context_length": 48, "patch_length": 6, "patch_stride": 6, "num_targets": CLASSES}
BY_CHANNEL = {"channels": 3, "averaged": None, "broadcast": (), "lay": lambda maps: maps.mT}

ARCHITECTURES = {
    "densenet": vision("densenet121", "features"),
    "googlenet": vision("googlenet", "inception5b", build={"aux_logits": False, "init_weights": False}),
    "efficientnet": vision("efficientnet_b0", "features"),
    "mobilenet_v3": vision("mobilenet_v3_small", "features"),
    "mnasnet": vision("mnasnet0_5", "layers"),
    "shufflenet": vision("shufflenet_v2_x0_5", "conv5"),
    "regnet": vision("regnet_y_400mf", "trunk_output"),
    "squeezenet": vision("squeezenet1_1", "classifier.2"),
    "alexnet": vision("alexnet", "features", (3, 224, 224)),
    "swin_v2": Architecture(
        lambda: tv.SwinTransformer(
            **STAGES,
            num_classes=CLASSES,
            block=tv.swin_transformer.SwinTransformerBlockV2,
            downsample_layer=tv.swin_transformer.PatchMergingV2,
        ),
        WIDE,
        "norm",
        channels=3,
    ),
    "torchvision_vit": Architecture(
        lambda: tv.VisionTransformer(64, 16, 3, 2, 32, 48, num_classes=CLASSES),
        SQUARE,
        "encoder.layers.encoder_layer_1",
        **tokens(1, 4, 4),
    ),
    "r3d": vision("r3d_18", "layer4", (3, 16, 32, 48)),
    "res2net": of_timm("res2net50_48w_2s", "layer4"),
    "ghostnet": of_timm("ghostnet_050", "blocks"),
    "poolformer": of_timm("poolformer_s12", "stages"),
    "mobilevit": of_timm("mobilevit_xxs", "final_conv", (3, 64, 128)),
    "pvt_v2": of_timm("pvt_v2_b0", "stages"),
    "deit_distilled": of_timm("deit_tiny_distilled_patch16_224", "blocks.1", build=SMALL, **tokens(2, 4, 6)),
    "eva02": of_timm(
        "eva02_tiny_patch14_224", "norm", (3, 56, 84), {"img_size": (56, 84), "depth": 2}, **tokens(1, 4, 6)
    ),
    "mixer": of_timm("mixer_s16_224", "norm", build={"img_size": WIDE[1:]}, **tokens(0, 4, 6)),
    "xcit": of_timm("xcit_nano_12_p16_224", "cls_attn_blocks.0", build=SMALL, **tokens(1, 4, 6)),
    # Untrained, its later stages' tokens all see the whole image alike, and have no place in it.
    "levit": of_timm("levit_128s", "stages.0", (3, 128, 128), {"img_size": 128}, **tokens(0, 8, 8)),
    "beit": of_hub("BeitForImageClassification", PATCHES, SQUARE, "beit.layernorm", "pixel_values", **tokens(1, 4, 4)),
    "dinov2_registers": of_hub(
        "Dinov2WithRegistersForImageClassification",
        PATCHES,
        WIDE,
        "dinov2_with_registers.layernorm",
        "pixel_values",
        **tokens(5, 4, 6),
    ),
    "videomae": of_hub(
        "VideoMAEForVideoClassification",
        {**PATCHES, "num_frames": 6},
        (6, 3, 64, 64),
        "videomae.encoder.layer.1",
        "pixel_values",
        averaged=2,
        broadcast=(2,),
        **tokens(0, 3, 4, 4),
    ),
    "electra": text("Electra", {**BLOCKS, "embedding_size": 16}, "electra.embeddings", "electra.encoder.layer.0"),
    "roformer": text("RoFormer", BLOCKS, "roformer.embeddings", "roformer.encoder.layer.0"),
    "deberta_v2": text(
        "DebertaV2", {**BLOCKS, "pooler_hidden_size": 32}, "deberta.embeddings", "deberta.encoder.layer.0"
    ),
    "convbert": text("ConvBert", {**BLOCKS, "embedding_size": 32}, "convbert.embeddings", "convbert.encoder.layer.0"),
    "mobilebert": text(
        "MobileBert",
        {**BLOCKS, "embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1},
        "mobilebert.embeddings",
        "mobilebert.encoder.layer.0",
    ),
    "modernbert": text(
        "ModernBert",
        {**BLOCKS, "bos_token_id": 1, "eos_token_id": END, "cls_token_id": 1, "sep_token_id": END},
        "model.embeddings",
        "model.layers.0",
    ),
    "llama": text("Llama", DECODER, "model.embed_tokens", "model.layers.0"),
    "mixtral": text("Mixtral", {**DECODER, "num_local_experts": 3}, "model.embed_tokens", "model.layers.0"),
    "gpt_neox": text("GPTNeoX", BLOCKS, "gpt_neox.embed_in", "gpt_neox.layers.0"),
    "bloom": text(
        "Bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 2}, "transformer.word_embeddings", "transformer.h.0"
    ),
    "falcon_without_mask": text(
        "Falcon",
        {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
        "transformer.word_embeddings",
        "transformer.h.0",
        lengths=lambda real: {},
    ),
    "hubert": of_hub("HubertForSequenceClassification", WAVES, (320,), "projector", "input_values", **SOUND),
    "wavlm": of_hub("WavLMForSequenceClassification", WAVES, (320,), "projector", "input_values", **SOUND),
    "whisper": of_hub(
        "WhisperForAudioClassification",
        {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "init_std": 0.2}
        | {"num_mel_bins": 10, "max_source_positions": 20, "classifier_proj_size": 16},
        (10, 40),
        "projector",
        "input_features",
        **SOUND | {"broadcast": (1,)},
    ),
    "ast": of_hub(
        "ASTForAudioClassification",
        {**BLOCKS, "num_mel_bins": 32, "max_length": 48, "patch_size": 8, "frequency_stride": 8, "time_stride": 8}
        | {"initializer_range": 0.1},
        (48, 32),
        "audio_spectrogram_transformer.layers.0",
        "input_values",
        **SOUND | tokens(2, 4, 6) | {"lay": lambda maps: maps.mT},
    ),
    "patchtsmixer": of_hub(
        "PatchTSMixerForTimeSeriesClassification",
        {**SERIES, "d_model": 16, "num_layers": 2, "head_aggregation": "avg_pool", "init_std": 0.2},
        (48, 3),
        "inject_scale",
        "past_values",
        **BY_CHANNEL,
    ),
    "patchtst": of_hub(
        "PatchTSTForClassification",
        {**SERIES, "d_model": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 24, "init_std": 0.2},
        (48, 3),
        "model.encoder",
        "past_values",
        **BY_CHANNEL,
    ),
    "gru_with_lengths": Architecture(
        Speech, (20, 5), "front", key="x", lengths=lambda real: {"frames": real.sum(1)}, **SOUND | {"broadcast": (2,)}
    ),
}
