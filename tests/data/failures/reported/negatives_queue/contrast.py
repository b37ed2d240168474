class Queue:
    def __init__(self):
        self.keys = []

    def push(self, key):
        self.keys.append(key)
        self.keys = self.keys[-2:]
