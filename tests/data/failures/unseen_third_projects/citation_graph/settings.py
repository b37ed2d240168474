SEED = 0
NODES = 60
FEATURES = 12
HIDDEN = 16
CLASSES = 3
RELATIONS = ("cites", "same_author", "same_venue")
EPOCHS = 12
LEARNING_RATE = 0.02
