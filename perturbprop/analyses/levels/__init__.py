"""The three levels at which `compare` measures a perturbation: behavior, geometry and attention."""
