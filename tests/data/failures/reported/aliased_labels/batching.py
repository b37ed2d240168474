from torch.nn.utils.rnn import pad_sequence


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    mask = ids != 0
    labels = ids
    labels[~mask] = -100
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
