"""Holds the built program to the reference, or one device to another, at real sizes."""
