"""The one path from text to token ids, to the head's input and to the reward."""
