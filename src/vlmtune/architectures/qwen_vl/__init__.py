"""Qwen-VL and Qwen-VL-Chat, the first generation. Pixels are an argument: forward opens no file."""

from vlmtune.architectures.qwen_vl.config import QWenConfig
from vlmtune.architectures.qwen_vl.model import QWenLMHeadModel
from vlmtune.architectures.qwen_vl.processor import QWenVLProcessor
from vlmtune.architectures.registry import Architecture

ARCHITECTURE = Architecture(QWenConfig, QWenLMHeadModel, QWenVLProcessor)
