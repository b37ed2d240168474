import tempfile

import zoo
from contracts import CLAUSES, load_contracts, tokenize
from transformers import (
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

set_seed(0)
model, tokenizer = zoo.fetch(CLAUSES)
max_length = min(tokenizer.model_max_length, model.config.max_position_embeddings)
dataset = tokenize(load_contracts(), tokenizer, max_length)
collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.2)

with tempfile.TemporaryDirectory() as output:
    args = TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    Trainer(model=model, args=args, train_dataset=dataset, data_collator=collator).train()
