"""Stands in for the model hub: a base model and a published adapter."""

from peft import LoraConfig, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration


def fetch(root, tokenizer):
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    base = T5ForConditionalGeneration(config)
    base.save_pretrained(f"{root}/base")
    lora = LoraConfig(r=4, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    get_peft_model(base, lora).save_pretrained(f"{root}/adapter")
    return f"{root}/base", f"{root}/adapter"
