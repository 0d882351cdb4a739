"""Generation for any described model: searches inside CUDA graphs, and a decoder for those that run outside."""

from lsaccel.engine.decoding.incremental import DecodingCache, IncrementalDecoder
from lsaccel.engine.decoding.results import Found
from lsaccel.engine.decoding.search import Search
from lsaccel.ops.decoding.tables import Rules, Sampling, Stop

__all__ = ["DecodingCache", "Found", "IncrementalDecoder", "Rules", "Sampling", "Search", "Stop"]
