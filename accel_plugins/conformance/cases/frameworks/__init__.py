"""What is built on the collectives, each against a one-process reference."""
