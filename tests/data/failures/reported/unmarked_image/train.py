"""Fine-tunes a tiny Llava with Trainer."""
import tempfile

import torch
from rows import Rows
from transformers import (CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration, Trainer,
                          TrainingArguments)

torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlavaForConditionalGeneration(LlavaConfig(
    vision_config=CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
    text_config=LlamaConfig(vocab_size=64, **sizes), image_token_index=1))
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=4, per_device_train_batch_size=2, use_cpu=True,
                             save_strategy="no", report_to="none", disable_tqdm=True)
    Trainer(model=model, args=args, train_dataset=Rows()).train()
