"""Tables, their summaries, and the figures that draw them."""
