import transformers


def build_model(tokenizer, names):
    config = transformers.DistilBertConfig(
        vocab_size=len(tokenizer),
        dim=32,
        hidden_dim=64,
        n_layers=1,
        n_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        id2label=dict(enumerate(names)),
    )
    model = transformers.AutoModel.from_config(config)
    print(f"{model.num_parameters():,} parameters")
    return model
