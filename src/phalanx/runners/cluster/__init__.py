"""A simulation whose parties are spread over the workers of a Ray cluster."""
