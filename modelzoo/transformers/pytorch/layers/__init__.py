"""The layers that the transformers share. Their attribute names appear in checkpoints, so do not rename them.

In tensor names, B is the batch, S the sequence, T the sequence attended to, H the hidden size, N the heads
and D a head's size.
"""

# ruff: noqa: F401 (the imports are this package's interface)
from .attention import KeyValueCache, MultiheadAttention, attention_bias, padding_bias, span_bias, sparse_bias
from .basics import NormType, dropout, embedding, linear, norm
from .embeddings import EmbeddingLayer, FixedPositions, LearnedPositions, padded_positions
from .ffn import ACTIVATIONS, GATES, Activation, FeedForward, Nonlinearity, dense, feed_forward
from .relative_positions import AlibiBias, Llama3Scaling, RelativePositionBias, Rotary
from .transformer import TransformerLayer, TransformerStack
