GENRES = ["comedy", "crime", "romance", "space"]
MAX_LENGTH = 24
MODEL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "problem_type": "multi_label_classification",
}
TRAINING = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
}
