"""Folders and files as the operating system sees them: finding models, and writing them without risk."""
