"""HotFlip: the search on one passage, the attack with its control, and what is measured on them."""
