"""The kinds of answer: how each is described, asked for and parsed."""
