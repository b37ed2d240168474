import tempfile

import settings
from films import load_films, prepare
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)
from vocabulary import build_tokenizer

set_seed(0)
films = load_films()
tokenizer = build_tokenizer(films["plot"])
config = BertConfig(
    vocab_size=len(tokenizer),
    pad_token_id=tokenizer.pad_token_id,
    num_labels=len(settings.GENRES),
    **settings.MODEL,
)

with tempfile.TemporaryDirectory() as output:
    trainer = Trainer(
        model=BertForSequenceClassification(config),
        args=TrainingArguments(output, **settings.TRAINING),
        train_dataset=prepare(films, tokenizer),
        data_collator=DataCollatorWithPadding(tokenizer),
    )
    trainer.train()
