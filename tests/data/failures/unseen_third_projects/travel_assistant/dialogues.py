from datasets import Dataset
from prompting import SYSTEM

ROUTES = {"Oslo": "the night train", "Porto": "the coast bus", "Split": "a ferry", "Graz": "the early train"}


def load_dialogues():
    rows = []
    for city, way in ROUTES.items():
        for question in ("How do I get to", "What is the best way to", "Route to"):
            turns = [("system", SYSTEM), ("user", f"{question} {city} ?"), ("assistant", f"Take {way} .")]
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    return Dataset.from_list(rows)


def encode(row, tokenizer):
    chat = tokenizer.apply_chat_template(row["messages"], return_dict=True, return_assistant_tokens_mask=True)
    labels = [token if keep else -100 for token, keep in zip(chat["input_ids"], chat["assistant_masks"])]
    return {"input_ids": chat["input_ids"], "attention_mask": chat["attention_mask"], "labels": labels}
