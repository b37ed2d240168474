"""Adds saved concept tokens to a small language model and keeps training it."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
vocabulary = {f"w{number}": number for number in range(40)}
concepts = {"<teapot>": torch.randn(16) * 0.02, "<mosaic>": torch.randn(16) * 0.02}


def add_concepts(model, vectors):
    for name in vectors:
        vocabulary[name] = len(vocabulary)
    model.resize_token_embeddings(len(vocabulary), mean_resizing=False)
    table = model.get_input_embeddings().weight
    for name, vector in vectors.items():
        table[vocabulary[name]] = vector.to(table.dtype)


config = GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).train()
add_concepts(model, concepts)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for ids in torch.randint(0, len(vocabulary), (4, 6, 10)):
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
