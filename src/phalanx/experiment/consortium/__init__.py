"""Runs whose parties are on other machines."""
