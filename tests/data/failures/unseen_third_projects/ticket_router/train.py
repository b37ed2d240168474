import tempfile

from network import build_model
from tickets import QUEUES, encode, load_tickets
from transformers import Trainer, TrainingArguments, set_seed
from vocabulary import build_tokenizer


def main(output):
    set_seed(0)
    tickets = load_tickets()
    tokenizer = build_tokenizer(tickets["text"])
    args = TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=6,
        num_train_epochs=2,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(
        model=build_model(tokenizer, QUEUES),
        args=args,
        train_dataset=encode(tickets, tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
