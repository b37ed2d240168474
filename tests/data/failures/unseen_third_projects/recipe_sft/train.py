import tempfile

from network import build_model
from peft import LoraConfig
from recipes import load_recipes
from transformers import DataCollatorWithPadding, set_seed
from trl import SFTConfig, SFTTrainer
from vocabulary import build_tokenizer

set_seed(0)
recipes = load_recipes()
tokenizer = build_tokenizer(recipes["text"])
collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)

with tempfile.TemporaryDirectory() as output:
    args = SFTConfig(
        output_dir=output,
        per_device_train_batch_size=4,
        max_steps=4,
        max_length=32,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    trainer = SFTTrainer(
        model=build_model(tokenizer),
        args=args,
        train_dataset=recipes,
        processing_class=tokenizer,
        data_collator=collator,
        peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()
