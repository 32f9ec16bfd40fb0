"""How what each head does relates to its response to a perturbation."""
