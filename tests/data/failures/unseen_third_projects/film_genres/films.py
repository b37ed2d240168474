from itertools import combinations

from datasets import Dataset
from settings import GENRES, MAX_LENGTH

PLOTS = {
    "comedy": "a wedding goes sideways",
    "crime": "two thieves plan one last job",
    "romance": "old friends fall in love",
    "space": "a crew drifts past Saturn",
}


def load_films():
    groups = [group for size in (1, 2, 3) for group in combinations(GENRES, size)]
    return Dataset.from_list(
        [{"plot": " while ".join(PLOTS[name] for name in group), "genres": list(group)} for group in groups]
    )


def prepare(films, tokenizer):
    def encode(film):
        example = tokenizer(film["plot"], truncation=True, max_length=MAX_LENGTH)
        example["labels"] = [int(name in film["genres"]) for name in GENRES]
        return example

    return films.map(encode, remove_columns=films.column_names)
