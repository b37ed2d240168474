import tempfile
from pathlib import Path

import yaml
from network import build_model
from peft import LoraConfig
from replies import as_demonstrations, load_pairs
from transformers import set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from vocabulary import build_tokenizer

cfg = yaml.safe_load(Path(__file__).with_name("config.yaml").read_text())
set_seed(cfg["seed"])
pairs = load_pairs()
tokenizer = build_tokenizer(text for pair in pairs for text in pair.values())

with tempfile.TemporaryDirectory() as work:
    supervised = SFTTrainer(
        model=build_model(tokenizer),
        args=SFTConfig(f"{work}/sft", **cfg["common"], **cfg["supervised"]),
        train_dataset=as_demonstrations(pairs),
        processing_class=tokenizer,
        peft_config=LoraConfig(**cfg["lora"]),
    )
    supervised.train()
    supervised.model.merge_and_unload().save_pretrained(f"{work}/merged")

    preference = DPOTrainer(
        model=f"{work}/merged",
        args=DPOConfig(f"{work}/dpo", **cfg["common"], **cfg["preference"]),
        train_dataset=pairs,
        processing_class=tokenizer,
        peft_config=LoraConfig(**cfg["lora"]),
    )
    preference.train()
