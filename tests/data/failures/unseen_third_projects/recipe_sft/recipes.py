from datasets import Dataset

DISHES = ["leek soup", "rye bread", "plum jam", "fried rice", "bean stew", "flat noodles"]
STEPS = ["chop and simmer", "mix , rest and bake", "boil with sugar until thick"]


def load_recipes():
    texts = [f"Dish : {dish} . Method : {step} ." for dish in DISHES for step in STEPS]
    return Dataset.from_dict({"text": texts})
