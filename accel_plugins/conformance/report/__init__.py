"""Shows results: in the terminal, as a page, as Markdown and as a declaration."""
