"""Trains a tiny Llama with Trainer on padded rows."""
import tempfile

import torch
from batching import collate
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32,
                                     num_hidden_layers=1, num_attention_heads=2))
rows = [{"input_ids": torch.randint(3, 64, (length,))} for length in range(4, 12)]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=4, per_device_train_batch_size=2, use_cpu=True,
                             save_strategy="no", report_to="none", disable_tqdm=True)
    Trainer(model=model, args=args, train_dataset=rows, data_collator=collate).train()
