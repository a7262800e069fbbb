"""What a vendor subclasses and declares. The package's top level exports these names."""
