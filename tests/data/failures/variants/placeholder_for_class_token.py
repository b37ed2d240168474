"""A collator reserves a placeholder for a class token that the SigLIP tower does not have."""
import torch
from transformers import LlamaConfig, LlavaConfig, LlavaForConditionalGeneration, SiglipVisionConfig

torch.manual_seed(0)
IMAGE, PATCHES = 1, 4
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
model = LlavaForConditionalGeneration(LlavaConfig(
    vision_config=SiglipVisionConfig(image_size=8, patch_size=4, **sizes), vision_feature_select_strategy="full",
    text_config=LlamaConfig(vocab_size=64, **sizes), image_token_index=IMAGE))


def encode(text):
    slots = torch.full((PATCHES + 1,), IMAGE)
    return torch.cat([slots, text])


ids = torch.stack([encode(torch.randint(2, 64, (5,))) for _ in range(2)])
model(input_ids=ids, pixel_values=torch.randn(2, 3, 8, 8), labels=ids).loss.backward()
