"""The rows of the comparison: for each, its data, its contenders, its check and its targets."""
