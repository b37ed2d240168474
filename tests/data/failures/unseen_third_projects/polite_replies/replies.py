from datasets import Dataset

ITEMS = ["kettle", "lamp", "radio", "chair"]


def load_pairs():
    return Dataset.from_list(
        [
            {
                "prompt": f"customer : my {item} {state} . agent :",
                "chosen": f" so sorry , a new {item} is on its way",
                "rejected": " not our problem",
            }
            for item in ITEMS
            for state in ("broke", "is late")
        ]
    )


def as_demonstrations(pairs):
    return pairs.remove_columns("rejected").rename_column("chosen", "completion")
