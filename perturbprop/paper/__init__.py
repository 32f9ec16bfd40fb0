"""The study of Chan, Liu, Allu and Hoang: its settings, and its published claims judged against ours."""
