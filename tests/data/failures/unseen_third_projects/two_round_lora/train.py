import tempfile
from pathlib import Path

from network import load_model, write_base
from notes import AUTUMN, SPRING
from transformers import (
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)
from vocabulary import build_tokenizer


def fit(model, tokenizer, texts, output, steps):
    args = TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=4,
        max_steps=steps,
        learning_rate=1e-2,
        logging_steps=5,
        logging_first_step=True,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=[tokenizer(text) for text in texts],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    model.save_pretrained(output)


set_seed(0)
tokenizer = build_tokenizer(SPRING + AUTUMN)
with tempfile.TemporaryDirectory() as directory:
    base, spring, autumn = (str(Path(directory) / name) for name in ("base", "spring", "autumn"))
    write_base(base, tokenizer)
    fit(load_model(base), tokenizer, SPRING, spring, steps=20)
    fit(load_model(base, adapter=spring), tokenizer, AUTUMN, autumn, steps=5)
