"""Photographs of faces with landmarks, and the parts that are cut from them."""
