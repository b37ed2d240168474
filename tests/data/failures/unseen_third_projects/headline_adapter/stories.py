TOWNS = ["Ashby", "Brill", "Corfe", "Dent"]
EVENTS = {
    "a new bridge was opened on Monday in": "bridge opens in",
    "heavy rain closed the roads of": "floods hit",
}
STORIES = [(f"{body} {town}", f"{title} {town}") for town in TOWNS for body, title in EVENTS.items()]


def encode(tokenizer):
    return [tokenizer(story, text_target=f"{headline} </s>") for story, headline in STORIES]
