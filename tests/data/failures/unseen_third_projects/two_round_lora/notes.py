PARTS = ["pump", "valve", "belt", "fan"]
SPRING = [f"the {part} was checked and found in good order" for part in PARTS] * 2
AUTUMN = [f"the {part} was cleaned and found in good order" for part in PARTS] * 2
