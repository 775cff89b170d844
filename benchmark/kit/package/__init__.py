"""Checks of the Python package that need a card. They use no test runner, which it may lack."""
