"""The algorithms behind ``Derived``, and the choice between them. docs/algorithms.md describes them."""
