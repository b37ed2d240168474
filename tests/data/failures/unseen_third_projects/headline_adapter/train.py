import tempfile

import zoo
from network import load_model
from stories import STORIES, encode
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)
from vocabulary import build_tokenizer

set_seed(0)
tokenizer = build_tokenizer(text for pair in STORIES for text in pair)
with tempfile.TemporaryDirectory() as work:
    model = load_model(*zoo.fetch(work, tokenizer))
    args = Seq2SeqTrainingArguments(
        output_dir=f"{work}/run",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = Seq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=encode(tokenizer),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )
    trainer.train()
