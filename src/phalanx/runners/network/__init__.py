"""Running between organisations: one process for each member, joined by mutual TLS."""
