"""Questions with answers: reading them, making their prompts, and grading a reply."""
