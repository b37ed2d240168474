"""Trains with Trainer on a loss that weights each row."""
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


class Weighted(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        logits = model(input_ids=inputs["input_ids"]).logits
        losses = [torch.nn.functional.cross_entropy(row[:-1], ids[1:]) for row, ids in zip(logits, inputs["labels"])]
        stacked = torch.tensor(losses)
        return (stacked * torch.linspace(1, 2, len(losses))).mean()


torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32,
                                     num_hidden_layers=1, num_attention_heads=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (8, 6))]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=4, per_device_train_batch_size=2, use_cpu=True,
                             save_strategy="no", report_to="none", disable_tqdm=True)
    Weighted(model=model, args=args, train_dataset=rows).train()
