"""Goes on training a saved LoRA adapter."""
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32,
                     num_hidden_layers=1, num_attention_heads=2)
with tempfile.TemporaryDirectory() as saved:
    get_peft_model(LlamaForCausalLM(config), LoraConfig(r=2, task_type="CAUSAL_LM")).save_pretrained(saved)
    model = PeftModel.from_pretrained(LlamaForCausalLM(config), saved)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (8, 6))]
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=4, per_device_train_batch_size=2, use_cpu=True,
                             save_strategy="no", report_to="none", disable_tqdm=True)
    Trainer(model=model, args=args, train_dataset=rows).train()
