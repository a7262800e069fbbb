"""A group's members and its life: it is made from a store, a rank and a size, and never changed.

It connects the other layers to each other, and may import them all. It reads none of torch's global state.
"""
