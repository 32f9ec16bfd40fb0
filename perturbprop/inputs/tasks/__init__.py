"""Tasks: questions with their answers, the prompts that are made of them, and the grading of written answers."""
