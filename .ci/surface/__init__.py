"""Readers of an API, which give it as lines of the form `item: fact`."""
