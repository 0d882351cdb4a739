"""The two ``--*-layers-to-keep`` flags are parsed as lists, but everything that reads them splits a string."""

from __future__ import annotations


def repair() -> None:
    from fairseq.models.transformer.transformer_config import DecoderConfig, EncDecBaseConfig

    for config in (EncDecBaseConfig, DecoderConfig):
        config.__dataclass_fields__["layers_to_keep"].type = str  # the command-line parser goes by this
