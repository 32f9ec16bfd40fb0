"""Head scores: what each attention head does on clean input."""
