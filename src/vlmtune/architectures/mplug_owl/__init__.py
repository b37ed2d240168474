"""mPLUG-Owl's video model: a ViT with temporal convolutions, an abstractor, and the native LLaMA."""

from vlmtune.architectures.mplug_owl.config import MplugOwlConfig
from vlmtune.architectures.mplug_owl.model import MplugOwlForConditionalGeneration
from vlmtune.architectures.mplug_owl.processor import MplugOwlProcessor
from vlmtune.architectures.registry import Architecture

ARCHITECTURE = Architecture(MplugOwlConfig, MplugOwlForConditionalGeneration, MplugOwlProcessor)
