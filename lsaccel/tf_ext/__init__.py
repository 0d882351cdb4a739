"""The fused kernels in TensorFlow: Keras layers, functions and an optimizer, and the plug-in for NeurST."""

import sys

from lsaccel.tf_ext.library import check_tensorflow_version

check_tensorflow_version()

from lsaccel.tf_ext.adam import Adam  # noqa: E402
from lsaccel.tf_ext.functional import cross_entropy, dropout, layer_norm, softmax  # noqa: E402
from lsaccel.tf_ext.layers import CrossEntropyLoss, Dropout, Embedding, LayerNorm, Softmax  # noqa: E402
from lsaccel.tf_ext.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer  # noqa: E402

__all__ = [
    "Adam",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Softmax",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "cross_entropy",
    "dropout",
    "layer_norm",
    "softmax",
]

# NeurST's `--include` does nothing but import a module, so the import itself must register the fused classes.
if "neurst.utils.registry" in sys.modules:
    from lsaccel.tf_ext.neurst_plugin import registry

    registry.on_import(sys.argv[1:])
