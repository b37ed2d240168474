from transformers import AutoConfig, AutoModelForImageClassification


def load_classifier(checkpoint, classes):
    config = AutoConfig.from_pretrained(checkpoint)
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    model = AutoModelForImageClassification.from_pretrained(checkpoint, config=config)
    model.convnext.embeddings.requires_grad_(False)
    return model
