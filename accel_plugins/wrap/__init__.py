"""The template that completes a finished torch backend."""
