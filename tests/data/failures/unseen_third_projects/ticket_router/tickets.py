from datasets import Dataset

QUEUES = ["billing", "shipping", "accounts"]
PHRASES = [
    ["I was charged twice", "the invoice is too high"],
    ["my parcel never came", "the box arrived open"],
    ["I cannot sign in", "please reset my password"],
]


def load_tickets():
    rows = [
        {"text": f"{opening} {phrase}", "label": queue}
        for queue, phrases in enumerate(PHRASES)
        for phrase in phrases
        for opening in ("hello ,", "urgent :", "dear support team ,")
    ]
    return Dataset.from_list(rows)


def encode(tickets, tokenizer):
    return tickets.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=24), batched=True)
