"""Phi-3-vision and Phi-3.5-vision: the native Phi-3 decoder and CLIP tower, joined by the HD transform."""

from vlmtune.architectures.phi3v.config import Phi3VConfig
from vlmtune.architectures.phi3v.model import Phi3VForCausalLM
from vlmtune.architectures.phi3v.processor import Phi3VProcessor
from vlmtune.architectures.registry import Architecture

ARCHITECTURE = Architecture(Phi3VConfig, Phi3VForCausalLM, Phi3VProcessor)
