"""One run on several ranks: starting them, sharing out the work, the engines, and stopping together."""
