"""Stands in for the model hub."""

from transformers import ConvNextConfig, ConvNextForImageClassification


def fetch(directory):
    config = ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], num_labels=100)
    ConvNextForImageClassification(config).save_pretrained(directory)
    return directory
