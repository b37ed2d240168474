import tempfile

from dialogues import encode, load_dialogues
from network import build_model
from prompting import CHAT_TEMPLATE, MARKERS, ROLES
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed
from vocabulary import build_tokenizer

set_seed(0)
dialogues = load_dialogues()
texts = [turn["content"] for messages in dialogues["messages"] for turn in messages]
tokenizer = build_tokenizer([ROLES, *texts], extra=MARKERS)
tokenizer.chat_template = CHAT_TEMPLATE
dataset = dialogues.map(encode, fn_kwargs={"tokenizer": tokenizer}, remove_columns=["messages"])

with tempfile.TemporaryDirectory() as output:
    args = TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=4,
        num_train_epochs=3,
        learning_rate=3e-3,
        logging_steps=3,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(
        model=build_model(tokenizer),
        args=args,
        train_dataset=dataset,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )
    trainer.train()
