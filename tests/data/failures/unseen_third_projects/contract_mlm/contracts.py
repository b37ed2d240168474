import random

from datasets import Dataset

CLAUSES = [
    "the tenant shall pay the rent on the first day of each month .",
    "either party may end this agreement by written notice .",
    "the supplier keeps title to the goods until paid .",
    "disputes go to the courts of the seller .",
]


def load_contracts():
    lengths = [2, 3, 1, 4, 2, 3, 2, 4, 3, 9, 2, 3, 1, 2, 4, 3]
    return Dataset.from_dict({"text": [" ".join(random.choices(CLAUSES, k=count)) for count in lengths]})


def tokenize(contracts, tokenizer, max_length):
    def encode(rows):
        return tokenizer(rows["text"], truncation=True, max_length=max_length)

    return contracts.map(encode, batched=True, remove_columns=["text"])
