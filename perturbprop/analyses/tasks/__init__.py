"""What a perturbation does to a model's answers, and to the words that it misspelt."""
