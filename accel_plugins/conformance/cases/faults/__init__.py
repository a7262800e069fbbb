"""What a backend does when ranks stall, die or disagree."""
