"""MPT as llm-foundry 0.4 defines it. The native class ignores most of its options, prefix-LM among them."""

from vlmtune.architectures.mpt.config import MPTConfig
from vlmtune.architectures.mpt.model import MPTForCausalLM
from vlmtune.architectures.mpt.processor import MPTProcessor
from vlmtune.architectures.registry import Architecture

ARCHITECTURE = Architecture(MPTConfig, MPTForCausalLM, MPTProcessor)
