"""Recipes: all the settings that determine a detector's regression targets."""
